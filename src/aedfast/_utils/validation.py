"""Argument validation, and scikit-learn's parameter protocol without the cost of importing it."""

import inspect
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
lazy from sklearn.exceptions import NotFittedError
lazy from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags, TransformerTags

from aedfast.exceptions import InputError
from aedfast.types import Float32


def check_integer(value: Any, name: str, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    if int(value) > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, got {value!r}")
    return int(value)


def check_positive(value: Any, name: str, *, allow_zero: bool = False) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf and (value or allow_zero)):
        rule = "non-negative" if allow_zero else "positive"
        raise InputError(f"{name} must be a finite {rule} number, got {value!r}")
    return float(value)


def check_fraction(value: Any, name: str, *, allow_zero: bool = False) -> float:
    if check_positive(value, name, allow_zero=allow_zero) > 1:
        raise InputError(f"{name} must be at most 1, got {value!r}")
    return float(value)


def check_choice(value: Any, name: str, choices: Collection[Any]) -> None:
    if value not in tuple(choices):
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_matrix(values: ArrayLike, name: str, n_features: int | None = None) -> Float32:
    """Return a C-contiguous float32 matrix, copying only if necessary. Values are not validated."""
    try:
        rows = np.asarray(values)
        if rows.dtype.kind == "c":
            raise TypeError("its values are complex")
        if not (rows.dtype == np.float32 and rows.flags.c_contiguous and rows.flags.aligned):
            with np.errstate(over="ignore"):
                rows = np.require(rows, np.float32, ["C", "A"])
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not an array of real numbers: {error}") from error
    if rows.ndim != 2:
        raise InputError(f"{name} must be shaped (rows, features), got {rows.shape}")
    if rows.size == 0:
        raise InputError(f"{name} is empty: its shape is {rows.shape}")
    if n_features is not None and rows.shape[1] != n_features:
        raise InputError(f"{name} has {rows.shape[1]} features, but {n_features} are expected")
    return rows


def check_finite(values: Float32, name: str) -> None:
    # The minimum and maximum reveal any NaN or infinity without allocating a mask.
    if values.size and not (np.isfinite(values.min()) and np.isfinite(values.max())):
        raise make_non_finite_error(values, name)


def make_non_finite_error(values: Float32, name: str) -> InputError:
    """Return the error for values that made a kernel's output non-finite."""
    indices = np.argwhere(~np.isfinite(values))
    if not len(indices):
        return InputError(
            f"{name} holds values too large for float32 arithmetic "
            f"(up to {np.abs(values).max():.3g}); rescale them"
        )
    kind = "NaN" if np.isnan(values[tuple(indices[0])]) else "infinity"
    return InputError(f"{name} holds {kind} at index {indices[0].tolist()}")


def make_rng(random_state: Any) -> np.random.Generator:
    """Return a generator for a seed, None, a ``Generator`` or scikit-learn's ``RandomState``."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31 - 1)
    try:
        return np.random.default_rng(random_state)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"random_state must be None, an integer of at least 0 or a NumPy generator, "
            f"got {random_state!r}"
        ) from error


def resolve_seed(random_state: Any) -> int:
    """Return an integer seed for ``random_state``, which a model file can store."""
    rng = make_rng(random_state)
    is_seed = isinstance(random_state, Integral) and int(random_state) < 2**32
    return int(random_state if is_seed else rng.integers(2**32))


def _make_not_fitted_error(message: str) -> InputError:
    """Return an ``InputError`` that is also scikit-learn's ``NotFittedError``."""

    class EstimatorNotFittedError(InputError, NotFittedError):  # type: ignore[misc]
        def __reduce__(self) -> tuple[Any, ...]:
            return _make_not_fitted_error, self.args

    return EstimatorNotFittedError(message)


class EstimatorMixin[Model]:
    """The constructor stores each argument under its name, and any ``**options`` as ``options``."""

    model_: Model

    @classmethod
    def _get_default_params(cls) -> dict[str, Any]:
        parameters = inspect.signature(cls).parameters.values()
        return {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.kind != parameter.VAR_KEYWORD
        }

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name. ``deep`` has no effect."""
        parameters = {name: getattr(self, name) for name in self._get_default_params()}
        return parameters | getattr(self, "options", {})

    def set_params(self, **parameters: Any) -> Self:
        """Set constructor arguments by name, and return the estimator."""
        for name, value in parameters.items():
            if name in self._get_default_params():
                setattr(self, name, value)
            elif hasattr(self, "options"):
                self.options[name] = value
            else:
                raise InputError(f"{type(self).__name__} has no parameter {name!r}")
        return self

    def __repr__(self) -> str:
        defaults = {name: repr(value) for name, value in self._get_default_params().items()}
        current = {name: repr(value) for name, value in self.get_params().items()}
        changed = (
            f"{name}={value}" for name, value in current.items() if value != defaults.get(name)
        )
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        is_classifier = hasattr(self, "predict")
        return Tags(
            estimator_type="classifier" if is_classifier else None,
            target_tags=TargetTags(required=is_classifier),
            classifier_tags=ClassifierTags(multi_label=True) if is_classifier else None,
            transformer_tags=TransformerTags() if hasattr(self, "transform") else None,
            input_tags=InputTags(two_d_array=False, string=True),
        )

    @property
    def _model(self) -> Model:
        if "model_" not in vars(self):
            raise _make_not_fitted_error(
                f"this {type(self).__name__} is not fitted yet; call fit first"
            )
        return self.model_
