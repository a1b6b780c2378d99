import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aedfast._utils.streams import (
    SlidingWindowStream,
    StreamChain,
    coalesce_blocks,
    concatenate_blocks,
    flag_last_block,
    run_stream,
    slice_windows,
)
from aedfast._utils.threads import map_jobs
from tests.streams import push_blocks

WINDOW_SHAPES = st.tuples(st.integers(1, 6), st.integers(1, 6), st.integers(0, 5))


def make_sum_stream(length, hop, padding):
    def sum_windows(rows, first, n):
        return np.float32([[part.sum()] for part in slice_windows(rows, first, n, length, hop)])

    return SlidingWindowStream(
        sum_windows,
        lambda n: 1 + n // hop,
        length=length,
        hop=hop,
        width=1,
        start=-(padding % length),
    )


def compute_reference_sums(rows, length, hop, padding):
    starts = np.arange(1 + len(rows) // hop) * hop - padding % length
    return np.float32([[rows[max(index, 0) : index + length].sum()] for index in starts])


def make_blocks(n, split_indices):
    rows = np.float32(np.random.default_rng(n).integers(1, 99, (n, 1)))
    return rows, np.split(rows, sorted(index % (n + 1) for index in split_indices))


@given(
    WINDOW_SHAPES,
    st.integers(1, 40) | st.integers(3000, 4000),
    st.lists(st.integers(0), max_size=4),
)
def test_output_is_independent_of_block_boundaries(shape, n, split_indices):
    rows, blocks = make_blocks(n, split_indices)
    actual = np.concatenate(list(push_blocks(make_sum_stream(*shape), blocks)))
    np.testing.assert_array_equal(actual, compute_reference_sums(rows, *shape))


@given(WINDOW_SHAPES, WINDOW_SHAPES, st.integers(1, 300), st.lists(st.integers(0), max_size=12))
def test_chain_matches_reference_on_several_threads(first, second, n, split_indices):
    rows, blocks = make_blocks(n, split_indices)

    def run_chain(_):
        chain = StreamChain(make_sum_stream(*first), make_sum_stream(*second))
        return np.concatenate([part for part, _ in run_stream(chain, flag_last_block(blocks))])

    (actual,) = map_jobs(run_chain, [None], 3)
    np.testing.assert_array_equal(
        actual, compute_reference_sums(compute_reference_sums(rows, *first), *second)
    )


def test_caller_may_reuse_its_buffer():
    stream, buffer, parts = make_sum_stream(5, 2, 0), np.empty((3, 1), np.float32), []
    rows = np.arange(12, dtype=np.float32).reshape(-1, 1)
    for index in range(0, 12, 3):
        buffer[:] = rows[index : index + 3]
        parts.append(stream.push(buffer, index == 9))
    np.testing.assert_array_equal(np.concatenate(parts), compute_reference_sums(rows, 5, 2, 0))


def test_coalescing_stops_at_size_empty_block_and_end():
    rows = np.arange(12, dtype=np.float32)
    parts = np.split(rows, [1, 3, 5, 6, 6, 11])
    actual = list(coalesce_blocks(flag_last_block(parts), 16))
    assert [(len(block), end) for block, end in actual] == [(5, 0), (1, 0), (5, 0), (1, 1)]
    np.testing.assert_array_equal(np.concatenate([block for block, _ in actual]), rows)


@pytest.mark.parametrize("first", [np.s_[:, :4], np.s_[:, ::2], np.s_[:0, :4]])
@pytest.mark.parametrize("order", "CF")
def test_blocks_are_concatenated_in_any_memory_layout(first, order):
    rows = np.arange(48, dtype=np.float32).reshape(6, 8)
    parts = [rows[first], rows.copy(order)[:, 2:6]]
    np.testing.assert_array_equal(concatenate_blocks(parts), np.concatenate(parts))
