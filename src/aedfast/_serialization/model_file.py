"""The model file: an uncompressed ZIP archive of one JSON tree and raw little-endian arrays.

The tree names ``SerializableModel`` classes and gives their fields. Loading builds only those
classes, checks each field against its annotation, and runs no code from the file.
"""

import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

import numpy as np

from aedfast._serialization.atomic import atomic_write
from aedfast._serialization.base import MODEL_REGISTRY, SerializableModel
from aedfast._serialization.migrations import FORMAT_VERSION, migrate_tree
from aedfast.exceptions import InputError, ModelFileError, WrongKindError
from aedfast.types import Float32, Float64, Int64, Mask

TREE_MEMBER = "model.json"
ROOT_DESCRIPTIONS = {"Model": "a detector", "EncoderModel": "an encoder"}
_FUNCTION_HINT = "pass it as --features MODULE:FUNCTION, or in Python as features=that_function"
MAX_TREE_BYTES = 2**24
MAX_ARRAY_BYTES = 2**32
DTYPES: dict[Any, str] = {Float32: "<f4", Float64: "<f8", Int64: "<i8", Mask: "|b1"}

_get_field_types: Callable[[type], dict[str, Any]] = cache(get_type_hints)


@dataclass(frozen=True)
class FunctionPlaceholder:
    """Replaces a features function if only stored data is needed. Calling it is an error."""

    name: str = ""

    def __call__(self, *_: object) -> None:
        raise InputError(
            f"new audio needs the features function {self.name!r:.200}; {_FUNCTION_HINT}"
        )


def write_model(path: str | PathLike[str], root: SerializableModel) -> None:
    """Write ``root`` to ``path`` atomically. Equal models give identical bytes."""
    members: dict[str, bytes] = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, SerializableModel):
            fields = {name: encode_value(field) for name, field in value.get_fields().items()}
            return {"kind": type(value).__name__, "fields": fields}
        if isinstance(value, np.ndarray):
            name, dtype = f"arrays/{len(members)}", value.dtype.newbyteorder("<")
            members[name] = value.astype(dtype, copy=False).tobytes()
            return {"array": name, "dtype": dtype.str, "shape": value.shape}
        if isinstance(value, tuple):
            return [encode_value(item) for item in value]
        return get_function_name(value) if callable(value) else value

    tree = {"format": "aedfast", "version": FORMAT_VERSION, "root": encode_value(root)}
    tree_json = json.dumps(tree, indent=1, default=lambda value: value.tolist())
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in {TREE_MEMBER: tree_json.encode(), **members}.items():
            archive.writestr(zipfile.ZipInfo(name), data)


def read_model[Root: SerializableModel](
    path: str | PathLike[str], root_class: type[Root], function: Callable[..., Any] | None = None
) -> Root:
    """Load a ``root_class`` model. ``function`` is the features function that it was trained on."""
    with Path(path).open("rb") as file:
        try:
            loader = _Loader(zipfile.ZipFile(file), function)
            tree = json.loads(loader.read_member(TREE_MEMBER, MAX_TREE_BYTES))
            if tree["format"] != "aedfast":
                raise ValueError(f"format must be 'aedfast', got {tree['format']!r:.50}")
            if tree["version"] > FORMAT_VERSION:
                raise ModelFileError(
                    f"it has format {tree['version']}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade aedfast"
                )
            migrate_tree(tree["root"], tree["version"])
            class_name = tree["root"]["kind"]
            if class_name in ROOT_DESCRIPTIONS and class_name != root_class.__name__:
                actual = ROOT_DESCRIPTIONS[class_name]
                expected = ROOT_DESCRIPTIONS.get(root_class.__name__, root_class.__name__)
                raise WrongKindError(f"it holds {actual}, and not {expected}")
            root: Root = loader.decode_node(tree["root"], root_class)
            if not loader.function_description:
                root.validate_output()
        except ModelFileError as error:
            raise type(error)(f"{path}: {error}") from None
        except Exception as error:  # on arbitrary bytes, zipfile alone raises eight types
            raise ModelFileError(
                f"{path} is not an aedfast model, or is truncated or corrupt ({error})"
            ) from error
    if isinstance(function, FunctionPlaceholder):
        return root
    # Outside the handler above, so that the function's own errors are not reported as corruption.
    if loader.function_description:
        try:
            root.validate_output()
        except InputError as error:
            raise InputError(
                f"{path} was trained with {loader.function_description}: {error}"
            ) from None
    elif function is not None:
        raise InputError(f"{path} has its own features, so it takes no features function")
    return root


def get_function_name(function: Any) -> str:
    """Return ``module:qualname``. The name is used in messages and keys, and is never imported."""
    if isinstance(function, FunctionPlaceholder):
        return function.name
    while isinstance(function, partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{getattr(named, '__module__', None) or '?'}:{named.__qualname__}"


class _Loader:
    def __init__(self, archive: zipfile.ZipFile, function: Callable[..., Any] | None) -> None:
        self._archive, self._function = archive, function
        self._unread_members = {member.filename: member for member in archive.infolist()}
        self.function_description = ""  # set when a field needs the function

    def read_member(self, name: str, max_bytes: int) -> bytes:
        """Each member is read once and none is compressed, so memory is bounded by the file."""
        member = self._unread_members.pop(name)
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed")
        if max(member.file_size, member.compress_size) > max_bytes:
            raise ValueError(f"{name} is larger than {max_bytes:,} bytes")
        return self._archive.read(member)

    def decode_node(self, node: Any, hint: Any) -> Any:
        origin, arguments = get_origin(hint), get_args(hint)
        if hint in DTYPES:
            return self._read_array(node, DTYPES[hint])
        if isinstance(hint, TypeAliasType):
            return self.decode_node(node, hint.__value__)
        if origin is Union:  # only ``X | None``
            return None if node is None else self.decode_node(node, arguments[0])
        if origin is tuple:  # only ``tuple[X, ...]``
            return tuple(self.decode_node(item, arguments[0]) for item in _check_type(node, list))
        if origin is Callable:
            name = "" if node is None else f" ({_check_type(node, str)!r:.200})"
            self.function_description = f"a features function{name}"
            if self._function is None:
                raise ModelFileError(
                    f"it was trained with {self.function_description}, which cannot be stored; "
                    f"{_FUNCTION_HINT}"
                )
            if isinstance(self._function, FunctionPlaceholder):
                return FunctionPlaceholder(node or "?")
            return self._function
        if origin is Literal:
            return arguments[arguments.index(node)]
        if hint is float:
            if not math.isfinite(_check_type(node, int, float)):
                raise ValueError(f"expected a finite number, got {node}")
            return node
        if hint in (bool, int, str) or origin is dict:
            return _check_type(node, origin or hint)
        model_class = MODEL_REGISTRY[node["kind"]]
        if issubclass(hint, SerializableModel) and not issubclass(model_class, hint):
            raise ModelFileError(f"expected {hint.__name__}, got {model_class.__name__}")
        hints = _get_field_types(model_class)
        fields = {
            name: self.decode_node(child, hints[name]) for name, child in node["fields"].items()
        }
        for name in fields.keys() - model_class.nan_allowed_fields:
            if isinstance(fields[name], np.ndarray) and not np.isfinite(fields[name]).all():
                raise ValueError(f"{model_class.__name__}.{name} holds NaN or infinity")
        value = model_class(**fields)
        if not isinstance(value, hint):
            raise TypeError(f"expected {hint.__name__}, got {model_class.__name__}")
        return value

    def _read_array(self, node: Any, dtype: str) -> Any:
        shape = [_check_type(size, int) for size in node["shape"]]
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > MAX_ARRAY_BYTES:
            raise ModelFileError(
                f"it declares an array of {size:,} bytes, over the limit of {MAX_ARRAY_BYTES:,}"
            )
        if node["dtype"] != dtype:
            raise TypeError(f"{node['array']} must have dtype {dtype}, got {node['dtype']!r:.50}")
        return np.frombuffer(self.read_member(node["array"], size), dtype).reshape(shape).copy()


def _check_type(value: Any, *types: type) -> Any:
    if type(value) not in types:
        raise TypeError(f"expected {types[0].__name__}, got {type(value).__name__}")
    return value
