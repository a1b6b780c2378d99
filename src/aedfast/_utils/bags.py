"""Bags of instances: the input of every multiple-instance tool."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aedfast._core import _row_table
from aedfast._utils.validation import check_matrix, make_non_finite_error
from aedfast.exceptions import InputError
from aedfast.types import Float32, Int64

type FeatureNames = tuple[str, ...] | None


class Bags:
    """Bags stored as one float32 matrix: bag ``i`` is ``instances[offsets[i]:offsets[i + 1]]``.

    An integer index returns one bag. A slice, a mask or an array of indices returns ``Bags``.

    Parameters
    ----------
    instances
        A list of bags, each shaped (instances, features), which are concatenated. With ``offsets``,
        one such matrix. A C-contiguous float32 array or memory map is then not copied.
    offsets : (bags + 1,)
        The first row of each bag, followed by the number of rows.

    Examples
    --------
    >>> bags = Bags.from_sizes(np.zeros((5, 2)), [3, 2])
    >>> len(bags), bags[1].shape
    (2, (2, 2))
    """

    def __init__(self, instances: Any, offsets: ArrayLike | None = None) -> None:
        self.feature_names = _get_column_names(instances)
        if offsets is None:
            bags, self.feature_names = convert_bags(instances)
            instances, offsets = np.concatenate(bags), get_bag_offsets(bags)
        self.instances: Float32 = _convert_bag(instances, "instances")
        offset_array, n_rows = np.asarray(offsets), len(self.instances)
        if offset_array.ndim != 1 or len(offset_array) < 2 or offset_array.dtype.kind not in "iu":
            raise InputError(f"offsets must be a 1-D array of 2 or more integers, got {offsets!r}")
        self.offsets: Int64 = offset_array.astype(np.int64)
        if offset_array[0] != 0 or offset_array[-1] != n_rows:
            raise InputError(
                f"offsets must span rows 0 to {n_rows}, got {offset_array[0]} to {offset_array[-1]}"
            )
        if (self.sizes <= 0).any():
            raise InputError(f"bag {np.argmax(self.sizes <= 0)} is empty")

    @classmethod
    def from_sizes(cls, instances: ArrayLike, sizes: ArrayLike) -> Self:
        """Split a matrix into consecutive bags.

        Parameters
        ----------
        instances : (instances, features)
        sizes : (bags,)
            The number of rows in each bag.

        Returns
        -------
        Bags
        """
        return cls(instances, np.insert(np.cumsum(sizes), 0, 0))

    @property
    def sizes(self) -> Int64:
        return np.diff(self.offsets)

    @property
    def n_features(self) -> int:
        return int(self.instances.shape[1])

    @property
    def shape(self) -> tuple[int]:
        """One entry per bag. With this, scikit-learn's splitters index bags like an array."""
        return (len(self),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """Return an object array with one entry per bag, even if all bags have the same size."""
        if dtype is not None and np.dtype(dtype) != object:
            raise InputError(
                "Bags are not one array of numbers. Use their .instances, or put PerInstance "
                "around a transformer, or FisherVector before a classifier of vectors"
            )
        return np.fromiter(self, object, len(self))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Float32]:
        return (self.instances[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Float32: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | NDArray[Any]) -> Bags: ...
    def __getitem__(self, index: Any) -> Float32 | Bags:
        if isinstance(index, tuple) and index[1:] == (...,):  # scikit-learn's indexing form
            index = index[0]
        starts, stops = self.offsets[:-1][index], self.offsets[1:][index]
        if starts.ndim == 0:
            return self.instances[starts:stops]
        if len(starts) and np.array_equal(starts[1:], stops[:-1]):
            subset = Bags.from_sizes(self.instances[starts[0] : stops[-1]], stops - starts)
        else:
            subset = Bags([self.instances[a:b] for a, b in zip(starts, stops, strict=True)])
        subset.feature_names = self.feature_names
        return subset

    def __repr__(self) -> str:
        return f"Bags({len(self)} bags, {len(self.instances)} x {self.n_features} instances)"


type BagsLike = Bags | Iterable[ArrayLike]


def _get_column_names(table: object) -> FeatureNames:
    """Return a data frame's column names. As in scikit-learn, they count only if all are str."""
    names = tuple(getattr(table, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def _convert_bag(bag: Any, name: str, n_features: int | None = None) -> Float32:
    if hasattr(bag, "toarray"):
        raise InputError(f"{name} is a sparse {type(bag).__name__}; make it dense with .toarray()")
    return check_matrix(bag, name, n_features)


def convert_bags(
    bags: BagsLike, n_features: int | None = None
) -> tuple[list[Float32], FeatureNames]:
    """Return one C-contiguous matrix per bag, and their common column names. No value is read."""
    if not isinstance(bags, Iterable) or hasattr(bags, "columns"):
        raise InputError(f"bags must be a list of arrays or Bags, got {type(bags).__name__}")
    matrices: list[Any] = list(bags)
    if not matrices:
        raise InputError("bags must hold at least one bag, got no bags")
    if n_features is None or isinstance(bags, Bags):
        n_features = _convert_bag(matrices[0], "bag 0", n_features).shape[1]
    if isinstance(bags, Bags):
        return matrices, bags.feature_names
    common_names = None
    for index in _row_table.find_unconverted_bags(matrices, n_features):
        names = _get_column_names(matrices[index])
        common_names = common_names or names
        if names and names != common_names:
            raise InputError(
                f"bag {index} has the feature names {names}, but earlier bags have {common_names}"
            )
        matrices[index] = _convert_bag(matrices[index], f"bag {index}", n_features)
    return matrices, common_names


def validate_bags(estimator: Any, bags: BagsLike) -> list[Float32]:
    """Return one matrix per bag, after checking the columns against those seen in ``fit``."""
    matrices, names = convert_bags(bags, estimator.n_features_in_)
    expected = tuple(getattr(estimator, "feature_names_in_", ()))
    class_name = type(estimator).__name__
    if names and expected and names != expected:
        raise InputError(
            "The feature names should match those that were passed during fit, in the same order: "
            f"expected {expected}, got {names}"
        )
    if names and not expected:
        message = f"X has feature names, but {class_name} was fitted without feature names"
        warnings.warn(message, stacklevel=3)
    if expected and not names:
        message = f"X does not have valid feature names, but {class_name} was fitted with them"
        warnings.warn(message, stacklevel=3)
    return matrices


def get_bag_sizes(bags: Sequence[Float32]) -> Int64:
    return np.fromiter(map(len, bags), np.int64, len(bags))


def get_bag_offsets(bags: Sequence[Float32]) -> Int64:
    return np.append(0, get_bag_sizes(bags).cumsum())


def make_non_finite_bag_error(bags: Sequence[Float32]) -> InputError:
    """Return an error that names the first bag with NaN, or else the one with the largest value."""
    index = int(np.argmax([np.abs(bag).max() for bag in bags]))  # argmax stops at a NaN
    return make_non_finite_error(bags[index], f"bag {index}")


def sample_rows(bags: Sequence[Float32], max_rows: int, rng: np.random.Generator) -> Float32:
    """Return all rows of the bags as one matrix, or a random sample of ``max_rows`` rows."""
    offsets = get_bag_offsets(bags)
    if offsets[-1] <= max_rows:
        return np.concatenate(bags)
    row_indices = np.sort(rng.choice(offsets[-1], max_rows, replace=False))
    parts = np.split(row_indices, np.searchsorted(row_indices, offsets[1:-1]))
    return np.concatenate([bags[i][rows - offsets[i]] for i, rows in enumerate(parts) if len(rows)])
