"""Converting scikit-learn's forms of ``y`` to tags, and a detector's outputs to the same form."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aedfast.exceptions import InputError
from aedfast.labels.class_names import get_name_key, normalize_name
from aedfast.types import Float64, Mask

type Tags = Iterable[str | Iterable[str]] | ArrayLike

PRESENT, ABSENT = 1, (0, -1)


@dataclass(frozen=True, eq=False)
class Targets:
    """The form of ``y``, and its classes in order: as ``names``, and as the original ``values``.

    "tags" is any number of names per recording, and "matrix" has a column per class. "single" is
    one class number per recording. "binary" gives whether the one class occurs.
    """

    form: Literal["tags", "matrix", "single", "binary"] = "tags"
    names: tuple[str, ...] = ()
    values: tuple[Any, ...] = ()

    @classmethod
    def from_y(cls, y: Any) -> Self:
        if (numbers := _convert_to_float_array(y)) is None:
            return cls()
        if numbers.ndim == 2:
            values = tuple(getattr(y, "columns", range(numbers.shape[1])))
            if len({get_name_key(str(value)) for value in values}) < len(values):
                raise InputError(f"two columns of the tags have the same name: {values}")
            return cls("matrix", _format_class_names(values), values)
        values = tuple(np.unique(np.asarray(y)).tolist())
        if not all(float(value).is_integer() for value in values):
            raise InputError(f"numbered classes must be integers, got {values!r:.60}")
        if len(values) == 2 and values[0] in ABSENT and values[1] == PRESENT:
            return cls("binary", (str(PRESENT),), values)
        return cls("single", _format_class_names([int(value) for value in values]), values)

    def convert_to_tags(
        self, y: Any, classes: Sequence[str] = ()
    ) -> tuple[Any, list[list[str]] | None]:
        """Return each recording's tags and unchecked classes. ``classes`` names a plain matrix."""
        if (numbers := _convert_to_float_array(y)) is None:
            return np.asarray(y) if hasattr(y, "columns") else y, None
        if numbers.ndim == 1 and self.form != "binary":
            names_by_value = dict(zip(self.values, self.names, strict=True))
            return [[names_by_value.get(number, f"{number:g}")] for number in numbers], None
        numbers = numbers.reshape(len(numbers), -1)
        names = np.array(
            _format_class_names(y.columns) if hasattr(y, "columns") else self.names or classes,
            object,
        )
        if len(names) != numbers.shape[1]:
            raise InputError(f"the tags have {numbers.shape[1]} columns for {len(names)} classes")
        if not (np.isin(numbers, (PRESENT, *ABSENT)) | np.isnan(numbers)).all():
            raise InputError(
                "a tag matrix must contain 1 (present), 0 or -1 (absent) or NaN (unchecked)"
            )
        present, unknown = ([[*names[r]] for r in m] for m in (numbers > 0, np.isnan(numbers)))
        return present, unknown if any(unknown) else None

    def check_learned(self, classes: Iterable[str]) -> None:
        """Results have a column for every class of ``y``, so none may be left out."""
        learned = set(map(get_name_key, classes))
        if missing := [name for name in self.names if get_name_key(name) not in learned]:
            raise InputError(f"no recording with sound in it has the class {missing[0]}")

    def get_classes(self, names: Sequence[str]) -> NDArray[Any]:
        """Return ``classes_`` for a detector whose ``names`` start with ``self.names``."""
        if len(names) == len(self.names) and not isinstance(self.values[0], str):
            return np.array(self.values)
        return np.array([*self.values, *names[len(self.names) :]], object)

    def format_logits(self, margins: Float64) -> Float64:
        """For two classes, return one logit in favour of the second, as scikit-learn does."""
        if self.form == "single" and margins.shape[1] == 2:
            return np.asarray(margins[:, 1] - margins[:, 0])
        return margins[:, 0] if self.form == "binary" else margins

    def format_probabilities(self, probabilities: Float64) -> Float64:
        return (
            np.hstack([1 - probabilities[:, :1], probabilities])
            if self.form == "binary"
            else probabilities
        )

    def format_predictions(
        self, classes: NDArray[Any], margins: Float64, tagged: Mask
    ) -> NDArray[Any]:
        if self.form == "binary":
            return np.asarray(classes[tagged[:, 0].astype(int)])
        if self.form == "single":
            return np.asarray(classes[margins.argmax(1)])
        return tagged


def _format_class_names(values: Sequence[Any]) -> tuple[str, ...]:
    """Pad integers with zeros, so that they keep their order in a model file."""
    width = max(len(str(value)) for value in values)
    return tuple(
        str(v).zfill(width) if isinstance(v, int) else normalize_name(str(v)) for v in values
    )


def _convert_to_array(y: Any) -> NDArray[Any] | None:
    with suppress(ValueError):  # lists of unequal length
        if (array := np.asarray(y.toarray() if hasattr(y, "toarray") else y)).ndim in (1, 2):
            return array
    return None


def _convert_to_float_array(y: Any) -> Float64 | None:
    """Return ``y`` as floats if it is numeric. All NaN is pandas' form of no tags."""
    array = _convert_to_array(y)
    if array is None or not array.size:
        return None
    if array.dtype.kind == "O":  # as from a data frame whose columns differ in type
        array = _convert_to_array(array.tolist())
    if array is None or array.dtype.kind not in "biuf" or np.isnan(array.astype(float)).all():
        return None
    return array.astype(np.float64)
