"""The base class of every object that a model file stores."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

MODEL_REGISTRY: dict[str, type[SerializableModel]] = {}


@dataclass(frozen=True, eq=False)
class SerializableModel:
    """An immutable training result, made of numbers, strings, arrays and other such results.

    It does not need scikit-learn, so inference starts quickly. The class name and the dataclass
    fields are stored, so a change to them needs a step in ``MIGRATIONS``. Cached properties are
    never stored.
    """

    nan_allowed_fields: ClassVar[tuple[str, ...]] = ()  # other stored arrays must be finite

    def __init_subclass__(cls) -> None:
        MODEL_REGISTRY[cls.__name__] = cls

    def get_fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def validate_output(self) -> None:
        """Raise ``InputError`` if a trial run fails. Loading calls this on the root object."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self.get_fields().values())
