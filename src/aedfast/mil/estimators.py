"""The scikit-learn base class of bag classifiers, ``SmoothMax`` and ``PerInstance``."""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, TransformerMixin, clone
from sklearn.utils import column_or_1d, compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from aedfast._utils.bags import (
    Bags,
    BagsLike,
    FeatureNames,
    convert_bags,
    get_bag_offsets,
    make_non_finite_bag_error,
    validate_bags,
)
from aedfast._utils.threads import limit_threads
from aedfast._utils.validation import check_positive
from aedfast.exceptions import InputError
from aedfast.mil.problem import MILProblem
from aedfast.mil.scorers import Scorer
from aedfast.mil.smooth_max import SmoothMaxLearner
from aedfast.types import Float32, Float64, Int64, Mask


def check_bag_labels(y: Any, n_bags: int) -> NDArray[Any]:
    labels = np.asarray(y.toarray() if issparse(y) else y)
    if labels.ndim not in (1, 2) or len(labels) != n_bags or not labels.size:
        raise InputError(f"y must have a row for each of {n_bags} bags, got shape {labels.shape}")
    return labels


def check_bag_weights(sample_weight: ArrayLike, n_bags: int) -> Float64:
    weights = np.asarray(sample_weight, np.float64)
    if weights.shape not in ((), (n_bags,)) or not 0 <= weights.min() <= weights.max() < np.inf:
        raise InputError(f"sample_weight must be {n_bags} finite numbers >= 0, got {weights}")
    return np.broadcast_to(weights, n_bags)


class BagInputMixin:
    """Declares that ``X`` holds bags, and exposes the column names that ``fit`` stores."""

    _feature_names: FeatureNames = None

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        """The column names seen in ``fit``. Defined only if the bags were data frames."""
        if self._feature_names is None:
            raise AttributeError("feature_names_in_ is defined only after a fit to data frames")
        return np.array(self._feature_names, object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags


def _is_indicator(labels: NDArray[Any]) -> bool:
    return labels.dtype.kind in "biuf" and bool(
        np.isin(labels[~np.isnan(labels)], (-1, 0, 1)).all()
    )


class BagClassifier(BagInputMixin, ClassifierMixin, BaseEstimator, ABC):  # type: ignore[misc]
    """Base class that converts ``y`` to a ``MILProblem``. A subclass implements ``fit_scorers``.

    ``class_weight`` is None, "balanced" or a dict. A dict is applied here. Subclasses implement
    "balanced", since some balance bags and others balance instances.
    """

    class_weight: Any
    n_threads: int | None

    @abstractmethod
    def fit_scorers(self, problem: MILProblem) -> list[Scorer]:
        """Return one scorer per subset of ``problem``, without modifying the estimator."""

    def fit(self, X: BagsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the classifier.

        Parameters
        ----------
        X
            Bags, each a dense array or a data frame shaped (instances, features).
        y : (bags,) or (bags, classes)
            One label per bag, or a 0/1 matrix in which NaN means "not checked".
        sample_weight : (bags,)

        Returns
        -------
        self
        """
        problem, attributes = self._make_problem(X, y, sample_weight)
        with limit_threads(self.n_threads):
            self.__dict__.update(attributes, scorer_=self._fit_scorer(problem))
        return self

    def _fit_scorer(self, problem: MILProblem) -> Scorer:
        """Return the scorer for ``fit``. A subclass may also set its fitted attributes here."""
        return self.fit_scorers(problem)[0]

    def _make_problem(
        self, X: BagsLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[MILProblem, dict[str, Any]]:
        """Return the training problem, and the fitted attributes that describe the input."""
        bags, feature_names = convert_bags(X)
        labels = check_bag_labels(y, len(bags))
        if labels.shape[1:] == (1,) and not _is_indicator(labels):
            labels = column_or_1d(labels, warn=True)
        multilabel = labels.ndim == 2
        encode_labels = self._encode_indicator_matrix if multilabel else self._encode_labels
        classes, positive, weights = encode_labels(labels)
        if sample_weight is not None:
            weights = weights * check_bag_weights(sample_weight, len(bags))[:, np.newaxis]
        for polarity, mask in (("positive", positive), ("negative", ~positive)):
            if len(missing := np.flatnonzero(~(mask & (weights > 0)).any(0))):
                name = classes[-positive.shape[1] :][missing[0]]
                raise InputError(f"class {name} has no {polarity} bag to learn from")
        if not (is_used := weights.any(1)).all():  # zero weights must not affect features
            bags = [bags[i] for i in np.flatnonzero(is_used)]
            positive, weights = positive[is_used], weights[is_used]
        subsets, groups = np.ones((1, len(bags)), bool), np.arange(len(bags))
        problem = MILProblem(bags, positive, weights, subsets, groups)
        return problem, {
            "classes_": classes,
            "multilabel_": multilabel,
            "n_features_in_": bags[0].shape[1],
            "_feature_names": feature_names,
        }

    def _encode_labels(self, labels: NDArray[Any]) -> tuple[NDArray[Any], Mask, Float64]:
        check_classification_targets(labels)
        classes, index = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise InputError(f"y must hold at least two classes, got only {classes[0]}")
        positive = index[:, np.newaxis] == np.arange(len(classes) == 2, len(classes))
        weights = np.ones(positive.shape) * self._compute_class_weights(labels)[:, None]
        return classes, positive, weights

    def _encode_indicator_matrix(self, labels: NDArray[Any]) -> tuple[NDArray[Any], Mask, Float64]:
        if not _is_indicator(labels):
            raise InputError(
                "a matrix y must hold 1 (present), 0 or -1 (absent) or NaN (unchecked)"
            )
        positive = labels > 0
        weights = np.column_stack([self._compute_class_weights(c.astype(int)) for c in positive.T])
        return np.arange(labels.shape[1]), positive, weights * ~np.isnan(labels)

    def _compute_class_weights(self, labels: NDArray[Any]) -> Float64:
        if not isinstance(self.class_weight, dict):
            return np.ones(len(labels))
        for weight in self.class_weight.values():
            check_positive(weight, "each class_weight", allow_zero=True)
        return np.asarray(compute_sample_weight(self.class_weight, labels))

    def _call_scorer(self, X: BagsLike, *, per_instance: bool) -> tuple[list[Any], Float32]:
        """Return the validated bags, and their scores or those of their instances."""
        if "scorer_" not in vars(self):  # check_is_fitted is slower than a small call
            check_is_fitted(self, "scorer_")
        scorer: Scorer = self.scorer_
        score = scorer.score_instances if per_instance else scorer.score_bags
        # Validating small bags takes as long as scoring them, so let the kernel do it.
        can_skip_checks = self.n_threads is None and self._feature_names is None
        if scorer.validates_bags and can_skip_checks and type(X) is list and X:
            try:
                return X, self._squeeze_binary_scores(score(X))
            except ValueError:
                pass  # convert the bags, or raise an error that names one
        bags = validate_bags(self, X)
        with limit_threads(self.n_threads):
            try:
                return bags, self._squeeze_binary_scores(score(bags))
            except InputError:
                raise make_non_finite_bag_error(bags) from None

    def _squeeze_binary_scores(self, scores: NDArray[Any]) -> NDArray[Any]:
        return scores[:, 0] if len(self.classes_) == 2 and not self.multilabel_ else scores

    def decision_function(self, X: BagsLike) -> Float64:
        """Score each bag.

        Parameters
        ----------
        X
            Bags, each shaped (instances, features).

        Returns
        -------
        (bags, classes) or (bags,)
            Uncalibrated scores. With two labels, a positive score predicts ``classes_[1]``.
        """
        return self._call_scorer(X, per_instance=False)[1].astype(np.float64)

    def predict(self, X: BagsLike) -> NDArray[Any]:
        """Predict each bag's labels.

        Parameters
        ----------
        X
            Bags, each shaped (instances, features).

        Returns
        -------
        (bags,) or (bags, classes)
            Labels, in the form that ``y`` had in ``fit``.
        """
        scores = self.decision_function(X)
        if self.multilabel_:
            return (scores > 0).astype(np.int64)
        indices = (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)
        return np.asarray(self.classes_[indices])

    def instance_scores(self, X: BagsLike) -> list[Float32]:
        """Score each instance, as ``decision_function`` would score a bag of it alone.

        Parameters
        ----------
        X
            Bags, each shaped (instances, features).

        Returns
        -------
        list
            For each bag, an array shaped (instances, classes), or (instances,) with two labels.
        """
        bags, scores = self._call_scorer(X, per_instance=True)
        return [scores[start:stop] for start, stop in pairwise(get_bag_offsets(bags).tolist())]

    def witnesses(self, X: BagsLike) -> Int64:
        """Find each bag's highest-scoring instance.

        Parameters
        ----------
        X
            Bags, each shaped (instances, features).

        Returns
        -------
        (bags, classes) or (bags,)
            Row indices within each bag.
        """
        return np.array([scores.argmax(0) for scores in self.instance_scores(X)])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class SmoothMax(SmoothMaxLearner, BagClassifier):
    """A linear score per instance and class, pooled over the bag by a smooth maximum.

    Features need no scaling. The bags are read in small batches and never copied whole.

    Parameters
    ----------
    C
        Smaller values regularise more, as noise on the features with a standard deviation of
        ``0.9 / sqrt(C)``.
    sharpness
        Pooling tends to the mean as this nears zero, and to the maximum as it grows. None selects
        1 to 3 by the length of the positive bags, since a sound fills less of a longer bag.
    competition
        How strongly an instance's scores for other classes lower its score for one class.
    n_steps
        The number of optimizer steps. The batch size grows with the data, so any size is covered.
    stride
        Each step reads one instance in this many, which suits segments that overlap.
    scale_floor
        For features with a common unit: the minimum standard deviation, as a fraction of the
        typical one. It stops a feature that was nearly constant in training from dominating later.
    neighbours
        The number of steps on each side that are pooled into a step of a ``Detector``'s timeline.
    class_weight
        "balanced" shifts the scores so that zero is the decision boundary for equal class priors.
    """


class PerInstance(  # type: ignore[call-arg]
    BagInputMixin,
    MetaEstimatorMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
    auto_wrap_output_keys=None,
):
    """Applies a transformer to every instance of every bag.

    Parameters
    ----------
    transformer
        Any scikit-learn transformer. A clone is fitted to the instances of all bags.

    Examples
    --------
    >>> from sklearn.preprocessing import StandardScaler
    >>> PerInstance(StandardScaler()).fit_transform([[[0.0], [4.0]], [[0.0]], [[4.0]]])[0].ravel()
    array([-1.,  1.], dtype=float32)
    """

    def __init__(self, transformer: Any) -> None:
        self.transformer = transformer

    def fit(
        self, X: BagsLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit a clone of the transformer.

        Parameters
        ----------
        X
            Bags, each shaped (instances, features).
        y, sample_weight
            One row per bag. Each instance gets its bag's label and weight.

        Returns
        -------
        self
        """
        bags = _convert_to_bags(X)
        labels, options = None, {}
        if y is not None:
            labels = check_bag_labels(y, len(bags)).repeat(bags.sizes, 0)
        if sample_weight is not None:
            weights = check_bag_weights(sample_weight, len(bags))
            options["sample_weight"] = weights.repeat(bags.sizes)
        instances = _get_read_only_instances(bags)
        self.transformer_ = clone(self.transformer).fit(instances, labels, **options)
        self.n_features_in_, self._feature_names = bags.n_features, bags.feature_names
        return self

    def transform(self, X: BagsLike) -> Bags:
        """Transform the instances.

        Parameters
        ----------
        X
            Bags, each shaped (instances, features).

        Returns
        -------
        Bags
            Dense bags of the same sizes as those in ``X``.
        """
        check_is_fitted(self, "transformer_")
        bags = _convert_to_bags(X)
        validate_bags(self, bags[:1])
        rows = self.transformer_.transform(_get_read_only_instances(bags))
        return Bags(rows.toarray() if issparse(rows) else rows, bags.offsets)


def _convert_to_bags(bags: BagsLike) -> Bags:
    return bags if isinstance(bags, Bags) else Bags(bags)


def _get_read_only_instances(bags: Bags) -> Float32:
    """A transformer with ``copy=False`` must not overwrite the caller's bags."""
    rows = bags.instances.view()
    rows.flags.writeable = False
    return rows
