"""``write_report``: one HTML file with embedded audio, images, style and script."""

import gzip
import json
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from hashlib import sha256
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from aedfast._parallel.cache import compute_fingerprint
from aedfast._parallel.mapping import (
    OnError,
    Progress,
    map_recordings,
    skip_failures,
    track_progress,
)
from aedfast._serialization.atomic import atomic_write
from aedfast._utils.threads import limit_threads
from aedfast._utils.validation import check_integer
from aedfast.audio.discovery import check_recordings, find_audio
from aedfast.audio.metadata import extract_groups, read_start_times
from aedfast.detection.inference import Threshold, resolve_thresholds
from aedfast.detector import Detector
from aedfast.evaluation.annotation_sets import read_reference
from aedfast.evaluation.comparison import Comparison
from aedfast.evaluation.metrics import count_above_thresholds
from aedfast.evaluation.scoring import compute_metrics
from aedfast.exceptions import AudioError, InputError
from aedfast.labels.matching import normalize_path
from aedfast.output.activity import Activity
from aedfast.report.cards import Excerpt, Media, Player, load_page_assets, render_template
from aedfast.report.highlights import AlignedReference, ExcerptSelector
from aedfast.report.plot import format_svg_points
from aedfast.types import Analysis, Recording

MAX_BYTES = 19_500_000
N_CONFUSIONS, N_PROBLEMS, CURVE_POINTS = 12, 100, 100


def write_report(
    detector: Detector,
    recordings: Iterable[Recording] | Mapping[str, Recording],
    path: str | PathLike[str] | BinaryIO,
    *,
    reference: Any = None,
    assume_empty: bool = False,
    n_clips: int = 12,
    threshold: Threshold = None,
    clock: bool = False,
    clock_offset: float | None = None,
    group_pattern: str | None = None,
    progress: Progress | None = None,
    on_error: OnError | None = None,
) -> None:
    """Scan the recordings, and write a page of under 20 MB that works offline.

    Parameters
    ----------
    detector
        A fitted detector.
    recordings
        A list, or a dict whose keys are the names to use in the page and its verdicts.
    path
        A file name that ends in ``.html``, or an open binary file.
    reference
        Labels in any form that ``evaluate`` takes. They add metrics, curves and mistakes.
    assume_empty
        Count the recordings that ``reference`` omits as having no events. By default they are
        left out of the comparison.
    n_clips
        The maximum number of detections to show per class.
    threshold
        The minimum score of an event, or a dict of them by class. Default: the model's thresholds.
    clock
        Draw activity by date and hour, from the start times in the files' names or headers.
    clock_offset
        Hours to add to the start times. It implies ``clock``.
    group_pattern
        A regular expression that finds each recording's site in its name. It implies ``clock``.
        By default a site is a directory.
    progress
        Called with the stage's name, and the completed and total counts.
    on_error
        Called with the index and error of an unreadable recording. The page lists them regardless.
    """
    if isinstance(path, str | PathLike) and Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report {path} must end in .html")
    given_names, audio = _resolve_names(recordings)
    names = [
        *map(normalize_path, given_names or (f"recording {index}" for index in range(len(audio))))
    ]
    model = detector.describe()
    classes = [item["name"] for item in model["classes"]]
    aligned = None
    if reference is not None:
        reference = read_reference(reference, assume_empty)
        aligned = AlignedReference(reference, given_names, len(audio), classes)
    player = Player.from_frame_extractor(detector.model_.features.frame_extractor)
    selector = ExcerptSelector(classes, check_integer(n_clips, "n_clips"), player.slowdown, aligned)

    activity = None
    if clock or clock_offset is not None or group_pattern is not None:
        sites = extract_groups(names, group_pattern, audio)
        activity = Activity(classes, sites, read_start_times(names, audio, clock_offset or 0))
    fingerprints: dict[str, int] = {}
    problems: list[tuple[str, str]] = []
    analyses: list[Analysis | AudioError] = []
    scanned = detector.scan(audio, threshold=threshold, classes=classes, timeline=True)
    for index, analysis in enumerate(track_progress(scanned, len(audio), "Analysing", progress)):
        if isinstance(analysis, AudioError):
            problems.append((names[index], analysis.cause))
            if on_error:
                on_error(index, analysis)
        else:
            problems += [(names[index], note) for note in analysis.notes]
            selector.add_recording(index, analysis)
            fingerprints[names[index]] = compute_fingerprint(audio[index])
            if activity:
                activity.add_recording(index, analysis)
                if activity.starts[index] is None:
                    problems.append((names[index], "it has no start time"))
            analysis = replace(analysis, timeline=None)
        if aligned:
            analyses.append(analysis)
    if not selector.n_recordings:
        raise InputError(f"no recording could be read; {': '.join(problems[0])}")

    n_trained_on = None
    if (training_fingerprints := detector.model_.training_fingerprints) is not None:
        n_trained_on = sum(
            map({*training_fingerprints.tolist()}.__contains__, fingerprints.values())
        )
    short_fingerprints = sorted((name, value % 2**32) for name, value in fingerprints.items())

    groups = {
        "overviews": selector.overviews.get_ranked(),
        "false_alarms": selector.false_alarms.get_ranked(),
        "misses": selector.misses.get_ranked(),
    }
    top = [excerpts.get_ranked() for excerpts in selector.top]
    by_rank = [e for rank in zip_longest(*groups.values(), *top) for e in rank if e is not None]
    with limit_threads(detector.n_threads):
        media = _encode_media(by_rank, audio, player, progress)
    page = _render_within_limit(
        [excerpt for excerpt in by_rank if excerpt in media],
        media,
        **groups,
        **(_compute_curves_and_metrics(aligned.compare_analyses(analyses)) if aligned else {}),
        top=top,
        names=names,
        identities={e: _make_clip_identity(names[e.recording], e) for e in media if e.event},
        encoded_fingerprints=_encode_json(short_fingerprints),
        report_id=sha256(ascii(short_fingerprints).encode()).hexdigest()[:16],
        starts=activity and activity.starts,
        activity=activity if activity and activity.sites else None,
        encoded_activity=activity and _encode_json(activity.to_dict()),
        clock_offset=clock_offset,
        group_pattern=group_pattern,
        unknown_classes=aligned.unknown_classes if aligned else [],
        n_trained_on=n_trained_on,
        axis=player.axis,
        classes=classes,
        model=model,
        thresholds=resolve_thresholds(detector.model_, detector.parents, threshold).tolist(),
        selection=selector,
        confusions=selector.confusions.most_common(N_CONFUSIONS),
        problems=problems[:N_PROBLEMS],
        n_problems=len(problems),
        slowdown=player.slowdown,
    )
    with atomic_write(path) if isinstance(path, str | PathLike) else nullcontext(path) as file:
        file.write(page)


def _resolve_names(recordings: Any) -> tuple[list[str] | None, list[Recording]]:
    """Return the recordings with their names. Paths are named as the commands name them."""
    is_dict = isinstance(recordings, Mapping)
    if not (audio := list(recordings.values() if is_dict else check_recordings(recordings))):
        raise InputError("there are no recordings to report on")
    if is_dict:
        return [str(name) for name in recordings], audio
    if not all(isinstance(item, str | PathLike) for item in audio):
        return None, audio
    given_names = {Path(item): item for item in audio if not isinstance(item, tuple)}
    files = find_audio(given_names)
    return [file.name for file in files], [given_names.get(file.path, file.path) for file in files]


def _encode_media(
    excerpts: Sequence[Excerpt],
    audio: Sequence[Recording],
    player: Player,
    progress: Progress | None,
) -> dict[Excerpt, Media]:
    """Read each recording once. Excerpts of a file that is no longer readable are omitted."""
    by_recording = defaultdict(list)
    for excerpt in excerpts:
        by_recording[excerpt.recording].append(excerpt)

    groups = list(by_recording.values())
    jobs = [(audio[value[0].recording], [(e.start, e.stop) for e in value]) for value in groups]
    results = map_recordings(
        lambda job: player.encode_data_urls(*job), jobs, "Cutting clips", progress
    )
    return {
        excerpt: media
        for group_index, encoded in skip_failures(results, lambda *_: None)
        for excerpt, media in zip(groups[group_index], encoded, strict=True)
    }


def _make_clip_identity(name: str, excerpt: Excerpt) -> dict[str, Any]:
    """Return the cells that identify a clip's row in the verdict table."""
    assert excerpt.event is not None
    (onset, offset), label = excerpt.stretch, excerpt.event.label
    return {"file": name, "onset": onset, "offset": offset, "label": label}


def _encode_json(value: object) -> str:
    """Return ``value`` as gzipped JSON in base64, which ``decodeJson`` in page.js reads."""
    text = json.dumps(value, separators=(",", ":"))
    return b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _compute_curves_and_metrics(comparison: Comparison) -> dict[str, Any]:
    """Return the metrics, each class's key in them, and its precision-recall curve."""
    curves, chance_levels = {}, {}
    for column in np.flatnonzero(comparison.present.any(0)).tolist():
        hits, false_positives = np.flip(count_above_thresholds(comparison, column), axis=1)
        # A run of equal recalls is drawn by its ends, and the curve begins at recall 0.
        is_corner = (np.diff(hits, prepend=-1) != 0) | (np.diff(hits, append=-1) != 0)
        precision = np.append((hits / (hits + false_positives))[is_corner], 1)
        recall = np.append(hits[is_corner] / hits[0], 0)
        shown = np.unique(np.linspace(0, len(recall) - 1, CURVE_POINTS).round().astype(int))
        x, y = np.repeat(recall[shown], 2)[1:-1], np.repeat(precision[shown], 2)[:-2]
        curves[column], chance_levels[column] = format_svg_points(x[::-1], y[::-1]), precision[0]
    metrics, keys = compute_metrics(comparison), comparison.classes
    assert comparison.seconds is not None  # every analysis has its duration
    return {
        "checked_seconds": comparison.compute_checked_seconds(comparison.seconds).tolist(),
        "metrics": metrics,
        "metric_keys": keys,
        "curves": curves,
        "chance_levels": chance_levels,
    }


def _render_within_limit(
    excerpts: list[Excerpt], media: Mapping[Excerpt, Media], **values: Any
) -> bytes:
    """Render the page with as many of the excerpts as fit, dropping the last first."""
    values |= load_page_assets("report/page.css", "report/page.js", "report/activity.js")
    while True:
        shown = {excerpt: media[excerpt] for excerpt in excerpts}
        page = render_template(
            "report/page.html", media=shown, n_dropped=len(media) - len(shown), **values
        )
        excess = len(page) - MAX_BYTES
        if excess <= 0 or not excerpts:
            return page
        while excess > 0 and excerpts:
            last = media[excerpts.pop()]
            excess -= len(last.audio) + len(last.picture)
