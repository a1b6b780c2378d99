"""Metrics against sed_eval, the sweep of K against its peers, and the report."""

from dataclasses import replace

import pytest

import aedfast
from benchmarks import reference_sweep
from benchmarks.corpora import read_tags
from benchmarks.event_lists import generate_event_lists, write_events
from tests.evaluation.oracle import compute_sed_eval_metrics


@pytest.fixture(scope="module")
def labels(make_mix):
    return read_tags(make_mix("scapes-tiny"))


@pytest.mark.parametrize(("n_events", "events_per_recording"), [(10_000, 5), (2000, 100)])
def test_evaluate(compare_speed, select_size, n_events, events_per_recording):
    event_lists = generate_event_lists(select_size(n_events, 200), events_per_recording)
    peers = {"sed_eval": lambda: compute_sed_eval_metrics(*event_lists)}
    metrics = compare_speed(lambda: aedfast.evaluate(*event_lists), peers, min_speedup=10, rounds=3)
    assert 0.3 < metrics["events"]["micro"]["f"] < 0.9


def test_evaluate_files(compare_speed, select_size, tmp_path):
    event_lists = generate_event_lists(select_size(100_000, 200), 20)
    paths = [write_events(tmp_path / f"{i}.tsv", events) for i, events in enumerate(event_lists)]
    assert compare_speed(lambda: aedfast.evaluate(*paths), rounds=3)["n_recordings"] == len(
        event_lists[0]
    )


def test_small_sweep(compare_speed, select_size, labels):
    component_counts = select_size((1, 4, 16), (2,))
    two_folds = select_size(
        labels, replace(labels, folds=[str(i % 2) for i in range(len(labels.paths))])
    )
    peers = {
        "librosa, scikit-learn, scikit-image": lambda: reference_sweep.run_peer_sweep(
            two_folds, component_counts
        )
    }
    assert len(
        compare_speed(
            lambda: reference_sweep.run_aedfast_sweep(two_folds, component_counts), peers, rounds=1
        )
    ) == 2 * len(component_counts)


def test_report(compare_speed, select_size, labels, tmp_path):
    detector = aedfast.Detector("mifv").fit(labels.paths, labels.tags)
    paths, page = labels.paths[: select_size(None, 3)], tmp_path / "report.html"
    compare_speed(
        lambda: aedfast.write_report(detector, paths, page, n_clips=select_size(4, 1)), rounds=2
    )
    assert page.stat().st_size < 20e6
