import pytest
from hypothesis import given
from hypothesis import strategies as st

from aedfast import AudioError
from aedfast._parallel.mapping import map_recordings, skip_failures


def convert_to_uppercase(name):
    if not name:
        raise AudioError("bad.wav", "it is empty")
    return name.upper()


@given(st.lists(st.sampled_from(["", "a", "b"]), max_size=40), st.integers(1, 3))
def test_results_failures_and_progress_are_ordered(names, n_threads):
    progress_calls, failed = [], []
    results = map_recordings(
        convert_to_uppercase,
        names,
        "Stage",
        lambda *args: progress_calls.append(args),
        n_threads=n_threads,
    )
    successes = list(
        skip_failures(results, lambda index, error: failed.append((index, error.cause)))
    )
    assert successes == [(i, name.upper()) for i, name in enumerate(names) if name]
    assert failed == [(i, "it is empty") for i, name in enumerate(names) if not name]
    assert progress_calls == [("Stage", count, len(names)) for count in range(len(names) + 1)]


def test_failure_is_raised_in_order_without_on_error():
    results = skip_failures(map_recordings(convert_to_uppercase, ["a", "", "b"]))
    assert next(results) == (0, "A")
    with pytest.raises(AudioError, match=r"bad\.wav"):
        next(results)
