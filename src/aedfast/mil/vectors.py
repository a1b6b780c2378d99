"""Bags as vectors: miFV and miSUP, section 3.2 of Kumar and Raj (2016)."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.utils.validation import check_is_fitted

from aedfast._utils.bags import (
    BagsLike,
    convert_bags,
    make_non_finite_bag_error,
    sample_rows,
    validate_bags,
)
from aedfast._utils.threads import limit_threads
from aedfast._utils.validation import check_integer, check_positive, make_rng
from aedfast.exceptions import InputError
from aedfast.gmm.mixture import (
    INSTANCE_VARIANCE_FLOOR,
    Encoding,
    Mixture,
    Normalization,
    fit_instance_mixture,
    get_max_sample_rows,
)
from aedfast.mil.estimators import BagClassifier, BagInputMixin
from aedfast.mil.problem import MILProblem, is_balanced
from aedfast.mil.scorers import Scorer, VectorScorer
from aedfast.mil.solvers.liblinear import fit_wide_svms
from aedfast.types import Float32

TIMELINE_NEIGHBOURS = 1  # a step of the timeline is scored as a bag of three segments

_mixture_cache: WeakKeyDictionary[MILProblem, dict[str, Mixture]] = WeakKeyDictionary()


@dataclass(eq=False, repr=False)
class _BagEncodingMixin:
    n_components: int = 4
    _: KW_ONLY
    variance_floor: float = INSTANCE_VARIANCE_FLOOR
    n_threads: int | None = None
    random_state: Any = None

    @abstractmethod
    def _make_encoding(self) -> Encoding: ...

    def _fit_mixture(self, bags: list[Float32], shrink_to_fit: bool = False) -> Mixture:
        n_components = check_integer(self.n_components, "n_components")
        floor = check_positive(self.variance_floor, "variance_floor")
        rng = make_rng(self.random_state)
        rows = sample_rows(bags, get_max_sample_rows(bags[0].shape[1], n_components), rng)
        if not np.isfinite(rows).all():
            raise make_non_finite_bag_error(bags)
        return fit_instance_mixture(rows, n_components, rng, floor, shrink_to_fit=shrink_to_fit)


@dataclass(eq=False, repr=False, kw_only=True)
class _SupervectorMixin:
    relevance: float = 16
    variances: bool = True
    normalization: Normalization = "improved"

    def _make_encoding(self) -> Encoding:
        return Encoding.create_supervector(self.relevance, self.variances, self.normalization)


class _VectorTransformer(_BagEncodingMixin, BagInputMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    def fit(self, X: BagsLike, y: Any = None) -> Self:
        """Fit the mixture to the instances of all bags.

        Parameters
        ----------
        X
            Bags, each shaped (instances, features).
        y
            Ignored.

        Returns
        -------
        self
        """
        bags, feature_names = convert_bags(X)
        self.encoding_ = self._make_encoding()
        with limit_threads(self.n_threads):
            self.mixture_ = self._fit_mixture(bags)
        self.n_features_in_, self._feature_names = self.mixture_.n_features, feature_names
        return self

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[Any]:
        check_is_fitted(self, "mixture_")
        columns = range(self.mixture_.kernels.get_vector_size(self.encoding_))
        return np.array([f"{type(self).__name__.lower()}{i}" for i in columns], object)

    def transform(self, X: BagsLike) -> Float32:
        """Encode each bag as one vector.

        Parameters
        ----------
        X
            Bags, each shaped (instances, features).

        Returns
        -------
        (bags, vector size)
        """
        check_is_fitted(self, "mixture_")
        bags = validate_bags(self, X)
        return self.mixture_.encode_bags(bags, self.encoding_, self.n_threads)


@dataclass(eq=False, repr=False, kw_only=True)
class _VectorClassifier(_BagEncodingMixin, BagClassifier):
    C: float = 1.0
    class_weight: Any = "balanced"

    def fit_scorers(self, problem: MILProblem) -> list[Scorer]:
        return self._fit_cost_path(problem, [self.C])

    def fit_path(
        self, X: BagsLike, y: ArrayLike, Cs: Iterable[float], sample_weight: ArrayLike | None = None
    ) -> list[Self]:
        """Fit one model per value of ``C``, sharing the mixture and the bag vectors.

        Parameters
        ----------
        X, y, sample_weight
            As in ``fit``.
        Cs
            The values of ``C``.

        Returns
        -------
        list
            A fitted clone for each value. This estimator is not modified.
        """
        models = [clone(self).set_params(C=cost) for cost in Cs]
        if not models:
            raise InputError(f"Cs must hold at least one value, got {Cs!r}")
        problem, attributes = self._make_problem(X, y, sample_weight)
        with limit_threads(self.n_threads):
            scorers = self._fit_cost_path(problem, [model.C for model in models])
        for model, scorer in zip(models, scorers, strict=True):
            vars(model).update(attributes, scorer_=scorer)
        return models

    def _get_cached_mixture(self, problem: MILProblem) -> Mixture:
        """Share one mixture between classifiers with the same ``problem``, settings and seed."""
        cache = _mixture_cache.setdefault(problem, {}) if isinstance(self.random_state, int) else {}
        key = repr((self.n_components, self.variance_floor, self.random_state))
        if key not in cache:
            cache[key] = self._fit_mixture(problem.real_bags, problem.allow_smaller_model)
        return cache[key]

    def _fit_cost_path(self, problem: MILProblem, costs: Sequence[float]) -> list[Scorer]:
        costs = [check_positive(cost, "C") for cost in costs]
        encoding, balanced = self._make_encoding(), is_balanced(self.class_weight)
        mixture = self._get_cached_mixture(problem)
        fits = fit_wide_svms(mixture.encode_bags(problem.bags, encoding), problem, costs, balanced)
        return [VectorScorer(mixture, encoding, linear, TIMELINE_NEIGHBOURS) for linear in fits]


@dataclass(eq=False, repr=False, kw_only=True)
class FisherVector(_VectorTransformer):
    """Encodes bags as Fisher vectors, under a Gaussian mixture that is fitted to the instances.

    Parameters
    ----------
    n_components
        The number of Gaussians.
    improved, weights
        As in ``aedfast.fisher_vectors``.
    variance_floor
        The minimum variance of a Gaussian, as a fraction of the feature's variance.
    """

    improved: bool = True
    weights: bool = False

    def _make_encoding(self) -> Encoding:
        return Encoding.create_fisher(self.improved, self.weights)


@dataclass(eq=False, repr=False)
class Supervector(_SupervectorMixin, _VectorTransformer):
    """Encodes bags as supervectors, under a Gaussian mixture that is fitted to the instances.

    Parameters
    ----------
    n_components, variance_floor
        As in ``FisherVector``.
    relevance, variances, normalization
        As in ``aedfast.supervectors``.
    """


@dataclass(eq=False, repr=False, kw_only=True)
class MiFV(_VectorClassifier):
    """A linear SVM on each bag's improved Fisher vector.

    Parameters
    ----------
    n_components, variance_floor
        As in ``FisherVector``.
    C
        The SVM's cost. The vectors are centred and scaled to unit total variance first.
    weights
        Whether to add eq. 6, the fraction of the bag that belongs to each component.
    """

    weights: bool = False

    def _make_encoding(self) -> Encoding:
        return Encoding.create_fisher(weights=self.weights)


@dataclass(eq=False, repr=False)
class MiSup(_SupervectorMixin, _VectorClassifier):
    """A linear SVM on each bag's supervector.

    Parameters
    ----------
    C
        As in ``MiFV``.
    n_components, relevance, variances, normalization, variance_floor
        As in ``Supervector``. ``variances=False`` is the paper's miSUP_MN.
    """
