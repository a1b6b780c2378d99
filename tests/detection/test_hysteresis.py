from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from aedfast.detection.hysteresis import HysteresisDecoder
from aedfast.detection.model import PostprocessingConfig


def reference_events(scores, threshold, max_gap, min_steps):
    """Return the (start, stop, peak) of each event in one complete column of scores."""
    odds = threshold / (1 - threshold) / 2
    runs, start = [], None
    for step, score in enumerate([*scores, 0]):
        if score >= odds / (1 + odds):
            start = step if start is None else start
        elif start is not None:
            runs.append((start, step, max(scores[start:step])))
            start = None
    events = []
    for start, stop, peak in (run for run in runs if run[2] >= threshold):
        if events and start - events[-1][1] <= max_gap:
            start, _, previous_peak = events.pop()
            peak = max(peak, previous_peak)
        events.append((start, stop, peak))
    return [e for e in events if e[1] - e[0] >= min_steps or e[:2] == (0, len(scores))]


@settings(max_examples=200)
@given(st.integers(0, 2**32), st.integers(1, 60), st.integers(0, 4), st.integers(0, 4))
def test_events_match_reference_for_any_block_sizes(seed, n_steps, max_gap, min_steps):
    rng = np.random.default_rng(seed)
    scores, thresholds = rng.random((n_steps, 3), np.float32), np.array([0.5, 0.8, 0.9])
    model = SimpleNamespace(
        features=SimpleNamespace(step_seconds=0.25),
        postprocessing=PostprocessingConfig(0, max_gap / 4, min_steps / 4),
        calibration=SimpleNamespace(event_thresholds=thresholds),
    )
    decoder = HysteresisDecoder(model, np.ones(3, bool), 0)
    blocks = np.split(scores, np.sort(rng.integers(0, n_steps + 1, rng.integers(12))))
    actual = [s for i, b in enumerate(blocks) for s in decoder.push(None, b, i + 1 == len(blocks))]
    expected = [
        (column, *event)
        for column in range(3)
        for event in reference_events(
            scores[:, column].tolist(), thresholds[column], max_gap, min_steps
        )
    ]
    assert sorted((*span[:3], span.score) for span in actual) == expected
