"""``evaluate``: how well predictions agree with a reference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aedfast._utils.validation import check_positive
from aedfast.detector import Detector
from aedfast.evaluation import metrics
from aedfast.evaluation.annotation_sets import read_predictions, read_reference, warn_of_left_out
from aedfast.evaluation.comparison import Comparison, Seconds, Threshold, align_annotations
from aedfast.exceptions import InputError


def evaluate(
    predictions: Any,
    reference: Any,
    *,
    classes: Sequence[str] | None = None,
    threshold: Threshold = None,
    seconds: Seconds = None,
    assume_empty: bool = False,
    segment_seconds: float = 1.0,
    collar_seconds: float = 0.2,
    collar_share: float = 0.2,
) -> dict[str, Any]:
    """Compare predictions with a reference, and return metrics per class and overall.

    Either side may be a file, a data frame, a matrix shaped (recordings, classes), or a list or
    dict with an entry per recording: its events, its tags, or a dict of scores. Recordings are
    paired by name where both sides have names, and otherwise in order.

    Parameters
    ----------
    predictions
        May also be what ``Detector.scan`` yields, or a ``Detector`` to apply to the reference.
    reference
        May also be ``Labels``, or a directory of class directories or label files.
    classes
        The classes to evaluate. For a matrix they name the columns, which default to the
        reference's classes in sorted order.
    threshold
        The minimum score of a tag or an event, or a dict of them by class. By default a detector
        uses its own thresholds, all given events count, and given scores tag a recording from
        0.5, or from 0 if they are not all between 0 and 1.
    seconds
        The duration of every recording, or a dict of durations by name, for rates per hour.
    assume_empty
        Count the recordings that the reference omits as having no events. By default they are
        left out with a warning.
    segment_seconds
        The segment duration of the segment-based metrics.
    collar_seconds, collar_share
        An event matches if its onset is within ``collar_seconds`` of the reference, and its offset
        within ``collar_seconds`` or the fraction ``collar_share`` of the reference's duration.

    Returns
    -------
    dict
        As in the JSON of ``aedfast evaluate``. Each of ``recordings``, ``segments``, ``events``,
        ``overlaps``, ``frames``, ``retrieval`` and ``false_alarms`` contains ``micro``, ``macro``
        and ``classes``, or is None if it needs times that are missing.

    >>> predicted, reference = [(0.1, 2.0, "dog", 0.9), (7.0, 8.0, "dog")], [(0.0, 2.1, "dog")]
    >>> evaluate(predicted, reference)["events"]["micro"]["precision"]
    0.5
    """
    tolerances = (
        check_positive(segment_seconds, "segment_seconds"),
        check_positive(collar_seconds, "collar_seconds", allow_zero=True),
        check_positive(collar_share, "collar_share", allow_zero=True),
    )
    if segment_seconds < 1e-5:
        raise InputError(f"segment_seconds must be at least 0.00001, got {segment_seconds!r}")
    reference_set = read_reference(reference, assume_empty)
    if not isinstance(predictions, Detector):
        prediction_set = read_predictions(predictions)
    elif reference_set.has_audio and reference_set.names:
        prediction_set = read_predictions(
            predictions.scan(reference_set.names, threshold=threshold)
        )
        prediction_set = replace(
            prediction_set, names=reference_set.names, columns=list(predictions.classes_)
        )
    else:
        raise InputError("a detector needs audio; give the reference as read_labels(file, audio)")
    comparison = align_annotations(prediction_set, reference_set, classes, threshold, seconds)
    if isinstance(predictions, Detector):
        comparison.left_out["not_labelled"] += reference_set.unlabelled
        warn_of_left_out("not_labelled", reference_set.unlabelled)
    return compute_metrics(comparison, *tolerances)


def compute_metrics(
    comparison: Comparison,
    segment_seconds: float = 1.0,
    collar: float = 0.2,
    fraction: float = 0.2,
) -> dict[str, Any]:
    """Return the result of ``evaluate`` for aligned predictions and reference."""
    classes, reference = comparison.classes, comparison.reference_events
    timed_metrics = dict.fromkeys(
        ["segments", "events", "overlaps", "frames", "retrieval", "false_alarms"]
    )
    if (events := comparison.predicted_events) is not None:
        predicted = events[comparison.find_evaluable(events)]
        timed_metrics["false_alarms"] = metrics.evaluate_false_alarms(comparison, predicted)
        if reference is not None:
            parts = comparison.clip_to_checked(events)
            timed_metrics |= {
                "segments": metrics.evaluate_segments(classes, reference, parts, segment_seconds),
                "events": metrics.evaluate_events(classes, reference, predicted, collar, fraction),
                "overlaps": metrics.evaluate_overlaps(classes, reference, predicted),
                "frames": metrics.evaluate_frames(comparison, reference, parts),
                "retrieval": metrics.evaluate_retrieval(classes, reference, predicted),
            }
    return {
        "n_recordings": len(comparison.present),
        "hours": None if comparison.seconds is None else float(comparison.seconds.sum() / 3600),
        "left_out": comparison.left_out,
        "recordings": metrics.evaluate_recordings(comparison),
        **timed_metrics,
    }
