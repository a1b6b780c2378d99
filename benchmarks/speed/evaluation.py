"""The speed of ``evaluate`` and ``crossval``, with the weak-labels paper's Tables 1 and 2."""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score

import aedfast
from benchmarks import corpora, data, reference_sweep
from benchmarks.event_lists import generate_event_lists, write_events
from benchmarks.harness import format_duration, format_number, format_table, time_call
from tests.evaluation.oracle import compute_sed_eval_metrics

PAPER_SVM_OPTIONS = {"roots": False, "rare_words": False, "C": 0.01, "class_weight": "balanced"}
METHOD_OPTIONS = {
    "instance-svm": PAPER_SVM_OPTIONS,
    "witness-svm": PAPER_SVM_OPTIONS,
    "mifv": {},
    "misup": {},
    "misup-mean": {},
    "smooth-max": {},
}


def measure_million_events():
    """sed_eval processes one recording at a time, so its time is extrapolated from a subset."""
    rows = []
    for events_per_recording, scale in ((5, 200), (100, 1000)):
        event_lists = generate_event_lists(10**6, events_per_recording)
        subset = [events[: len(events) // scale] for events in event_lists]
        aedfast.evaluate(*subset)  # imports are not timed
        compute_sed_eval_metrics(*(events[:1] for events in subset))
        peer_seconds = scale * time_call(compute_sed_eval_metrics, *subset)[1]
        _, list_seconds = time_call(aedfast.evaluate, *event_lists)
        with tempfile.TemporaryDirectory() as directory:
            paths = [
                write_events(Path(directory, f"{index}.tsv"), events)
                for index, events in enumerate(event_lists)
            ]
            del event_lists
            _, file_seconds = time_call(aedfast.evaluate, *paths)
        cells = [
            f"{format_duration(seconds)} ({format_number(peer_seconds / seconds)}x)"
            for seconds in (list_seconds, file_seconds)
        ]
        rows.append([events_per_recording, *cells, format_duration(peer_seconds)])
    header = ["Events per recording", "From lists", "From two files", "sed_eval, from lists"]
    return format_table(header, rows)


def measure_sweep():
    """The peers' time is extrapolated from one of five equal folds, which share the decoding."""
    labels = corpora.read_tags(data.make_soundscapes())
    mean_aps, seconds = time_call(reference_sweep.run_aedfast_sweep, labels)
    targets, is_test = reference_sweep.build_tag_matrix(labels), np.array(labels.folds) == "1"
    reference_sweep.extract_frames(labels.paths[:1])  # imports are not timed
    frames, decoding_seconds = time_call(reference_sweep.extract_frames, labels.paths)
    margins, fold_seconds = time_call(reference_sweep.score_fold, frames, targets, is_test)
    peer_aps = [average_precision_score(targets[is_test], scores) for scores in margins.values()]
    peer_seconds = decoding_seconds + 5 * fold_seconds
    rows = [
        ["aedfast", format_duration(seconds), f"{np.mean(list(mean_aps.values())):.3f}"],
        ["Peers", format_duration(peer_seconds), f"{np.mean(peer_aps):.3f} in fold 1"],
    ]
    return format_table(["Sweep of K", "Time", "Mean AP"], rows)


def measure_paper_table_1():
    """Also gives the training times of the paper's Figure 1."""
    labels, rows = corpora.read_tags(data.make_soundscapes("scapes-22h")), []
    for method, options in METHOD_OPTIONS.items():
        (result,) = aedfast.crossval(labels, method=method, calibrate=False, **options)
        rows.append(
            [
                method,
                f"{result['recordings']['macro']['average_precision']:.3f}",
                format_duration(result["training_seconds"] / len(result["classes"])),
                format_duration(result["feature_seconds"]),
            ]
        )
    return format_table(["Method", "Mean AP", "Training per class", "Features"], rows)


def measure_paper_table_2():
    labels = corpora.read_tags(data.make_soundscapes("scapes-22h"))
    mean_aps, seconds = time_call(reference_sweep.run_aedfast_sweep, labels)
    counts = reference_sweep.COMPONENT_COUNTS
    rows = [
        [method, *(f"{mean_aps[method, k]:.3f}" for k in counts)]
        for method in reference_sweep.METHODS
    ]
    header = [f"Mean AP, in {format_duration(seconds)}", *(f"K={k}" for k in counts)]
    return format_table(header, rows)


TABLES = {
    "million_events": measure_million_events,
    "sweep": measure_sweep,
    "paper_table_1": measure_paper_table_1,
    "paper_table_2": measure_paper_table_2,
}
