"""Rankings of synthetic vectors, against a reference loop over every step."""

import shutil
from itertools import pairwise, takewhile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aedfast._serialization.signature import FileSignature
from aedfast._utils.numerics import normalize_rows
from aedfast.features.projection import QUANTIZATION_STEP
from aedfast.search import ranking, store
from aedfast.search.archive import Archive
from aedfast.search.queries import LinearQuery
from aedfast.search.store import pack_vectors


def take_until_drop(fraction, peak, side):
    return [*takewhile(lambda score: score >= peak - np.float32(fraction) * abs(peak), side)]


def find_reference_peaks(scores):
    """Yield (step, steps before, steps after) for each distinct sound of one recording."""
    for step, peak in enumerate(scores):
        sides = (
            scores[:step][::-1][: ranking.PEAK_RADIUS],
            scores[step + 1 :][: ranking.PEAK_RADIUS],
        )
        if peak > -np.inf and not (
            any(score >= peak for score in take_until_drop(ranking.MIN_PROMINENCE, peak, sides[0]))
            or any(
                score > peak for score in take_until_drop(ranking.MIN_PROMINENCE, peak, sides[1])
            )
        ):
            lengths = (len(take_until_drop(ranking.EDGE_DROP, peak, side)) for side in sides)
            yield step, *(min(length, ranking.PEAK_RADIUS // 2 - 1) for length in lengths)


@given(st.lists(st.sampled_from([-np.inf, -3, 0, 5, 7, 8, 9, 10, 10]), min_size=1, max_size=150))
def test_peaks_match_reference(values):
    scores, steps = np.array(values, np.float32), np.flatnonzero(np.isfinite(values))
    kept, *lengths = ranking.select_peaks(scores, steps, steps, len(scores) - 1 - steps)
    assert [*zip(steps[kept], *lengths, strict=True)] == [*find_reference_peaks(scores)]


@pytest.fixture(scope="module")
def synthetic(collection, tmp_path_factory):
    """A ranking of many blocks with silence and a replaced recording, and all its matches."""
    directory, rng = tmp_path_factory.mktemp("synthetic"), np.random.default_rng(0)
    shutil.copy(collection.index.path / store.FEATURES_FILE, directory)
    store.create_database(directory, directory, {}, 0)
    writer = store.IndexWriter(directory, store.read_snapshot(directory))
    query, step = LinearQuery.from_weights(normalize_rows(rng.standard_normal(256))), 0.48
    scores = {}
    for number in [*range(90), 4]:
        n = int(rng.choice([1, 2, 50, 64, 700]))
        noise = rng.integers(-2, 3, (n + 2, 256))
        values, is_non_silent = noise[2:] + noise[1:-1] + noise[:-2], rng.random(n) < 0.97
        codes = pack_vectors((values * QUANTIZATION_STEP).astype(np.float32), is_non_silent)
        writer.append(f"{number}.wav", n * step, FileSignature(0, 0, 0), (), codes)
        products = np.where(is_non_silent, values @ query.weights.astype(int), -np.inf)
        scores[str(directory / f"{number}.wav")] = products.astype(np.float32)
    writer.commit()
    matches = [
        (
            values[row],
            path,
            max(row - before - 0.5, 0) * step,
            min(row + after + 1.5, len(values)) * step,
        )
        for path, values in scores.items()
        for row, before, after in find_reference_peaks(values)
    ]
    archive = Archive(store.read_snapshot(directory), directory, collection.index.features)
    products = {
        (path, round(onset, 3), round(offset, 3)): product
        for product, path, onset, offset in matches
    }
    return ranking.Ranking(archive, query), products


def look_up_products(matches, products):
    return [products[m.path, round(m.onset, 3), round(m.offset, 3)] for m in matches]


@pytest.mark.parametrize(
    ("n", "per_recording"), [(1, None), (20, None), (60, 1), (70, 2), (10**6, None)]
)
def test_best_matches_are_exact(synthetic, n, per_recording, monkeypatch):
    monkeypatch.setattr(ranking, "INITIAL_BLOCK_COUNT", 0)
    monkeypatch.setattr(ranking, "BLOCK_BATCH_SIZE", 50)
    ranked, products = synthetic
    by_path = {}
    for (path, *_), product in sorted(products.items(), key=lambda item: -item[1]):
        by_path.setdefault(path, []).append(product)
    expected = sorted(
        (p for values in by_path.values() for p in values[:per_recording]), reverse=True
    )[:n]
    matches = ranked.find_best(n, per_recording)
    assert look_up_products(matches, products) == expected
    assert all(a.path != b.path or a.offset <= b.onset for a, b in pairwise(sorted(matches)))


def test_skipped_intervals_are_excluded(synthetic):
    ranked, _ = synthetic
    best = ranked.find_best(30)
    assert ranked.find_best(20, skip=best[:10]) == best[10:]
    assert best[0].path not in [match.path for match in ranked.find_best(100, skip=[best[0].path])]
    np.testing.assert_allclose(
        ranked.score_examples(best), [match.score for match in best], rtol=1e-6
    )


def test_nearest_matches_are_closest_to_the_score(synthetic):
    ranked, _ = synthetic
    distances = sorted(abs(match.score - 0.1) for match in ranked.find_best(10**6))
    assert [abs(m.score - 0.1) for m in ranked.find_nearest(0.1, 150)] == pytest.approx(
        distances[:150]
    )
