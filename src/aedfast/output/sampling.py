"""Drawing a stratified random sample of an archive's windows, by their scores.

The strata halve by rank, so that the few windows with high scores are sampled densely and every
window has a known probability. The scores are read in blocks, and may be mapped from a file.
"""

import math
import os
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from aedfast._parallel.cache import compute_fingerprint
from aedfast._parallel.mapping import OnError, Progress
from aedfast._utils.numerics import expit
from aedfast._utils.validation import check_integer, resolve_seed
from aedfast.audio.discovery import AudioPath, check_recordings, find_audio, make_path_absolute
from aedfast.detection.windows import (
    CODES_PER_LOGIT,
    MAX_CODE,
    Codes,
    FittedDetector,
    ScoredArchive,
    encode_margins,
    score_archive,
)
from aedfast.exceptions import AedfastWarning, InputError
from aedfast.labels.class_names import get_name_key
from aedfast.labels.tables import format_list
from aedfast.output.sample_table import Census, Design, SampleRow, SampleTable
from aedfast.types import Float64, Int64, Recording

BLOCK_WINDOWS = 2**18
TOP_STRATUM_WINDOWS = 24  # The strata halve by rank until the top one has about this many.
MIN_STRATUM_WINDOWS = 3
MAX_RANK_STRATA = 10  # In a larger archive, they shrink by a greater factor than two.
# This fraction of the draws is shared equally, for the precision of the small top strata. The rest
# follow a power of the strata's sizes, between proportional allocation (1) and Neyman's allocation
# for a rate that is inverse to size (0.5).
EQUAL_ALLOCATION_FRACTION, ALLOCATION_EXPONENT = 0.3, 0.8


class Strata:
    """Ranges of one class's codes, in ascending order. One starts at the model's threshold.

    Another starts at ``min_exact_code``. ``edges`` has each stratum's lowest code, and ``sizes``
    its number of windows, which may be zero.
    """

    def __init__(self, codes: Codes, min_exact_code: int = -MAX_CODE) -> None:
        self.codes = codes
        histogram = np.zeros(2 * MAX_CODE + 1, np.int64)
        self.checksum = 0
        for _, block in self._iter_blocks():
            histogram += np.bincount(block.astype(int) + MAX_CODE, minlength=len(histogram))
            self.checksum = zlib.crc32(block, self.checksum)
        counts_below = np.append(0, np.cumsum(histogram))
        top_size = min(TOP_STRATUM_WINDOWS, len(codes))
        count = min(MAX_RANK_STRATA, 1 + round(math.log2(len(codes) / top_size)))
        ranks = np.geomspace(len(codes), top_size, count)[1:]
        # The threshold replaces a boundary that would leave a very small stratum beside it.
        detected_count = len(codes) - counts_below[MAX_CODE]
        ranks = ranks[np.abs(np.log2(ranks / max(detected_count, 1))) > 0.5]
        if min_exact_code > -MAX_CODE and (ranks < detected_count).sum() < 2:
            # Lower thresholds are not listed, so give the table of thresholds two higher ones.
            ranks = np.append(ranks[ranks > detected_count], detected_count * np.array([2, 1]) // 3)
            ranks = ranks[ranks >= MIN_STRATUM_WINDOWS]
        bins = counts_below.searchsorted(len(codes) - ranks, "right") - 1
        bins = np.union1d(bins[counts_below[bins] > 0], [0, min_exact_code + MAX_CODE, MAX_CODE])
        self.edges: Int64 = bins - MAX_CODE
        self.sizes: Int64 = np.add.reduceat(histogram, bins)
        self.first_detected = int(self.edges.searchsorted(0))

    def _iter_blocks(self) -> Iterator[tuple[int, Codes]]:
        for start in range(0, len(self.codes), BLOCK_WINDOWS):
            yield start, np.ascontiguousarray(self.codes[start : start + BLOCK_WINDOWS])

    def get_strata(self, indices: Any) -> Int64:
        """Return the stratum of each window that ``indices`` selects."""
        return np.asarray(self.edges.searchsorted(self.codes[indices], "right") - 1)

    def count_by_recording(self, starts: Int64) -> Int64:
        """Count windows by recording and stratum. ``starts`` has each recording's first window."""
        counts = np.zeros((len(starts), len(self.sizes)), np.int64)
        for start, block in self._iter_blocks():
            indices = np.arange(start, start + len(block))
            recordings = starts.searchsorted(indices, "right") - 1
            np.add.at(counts, (recordings, self.get_strata(indices)), 1)
        return counts

    def draw_windows(
        self, n: int, rng: np.random.Generator, excluded: Int64
    ) -> tuple[Int64, Float64]:
        """Return up to ``n`` windows in random order, and the probability of drawing each.

        ``excluded`` has the distinct windows that must not be drawn.
        """
        sizes = self.sizes - np.bincount(self.get_strata(excluded), minlength=len(self.sizes))
        expected = _allocate_draws(sizes, n)
        # Systematic rounding keeps each stratum's expected count, and the total.
        counts = np.diff(np.floor(np.append(0, expected.cumsum()).round(9) + rng.random()))
        positions = [
            _draw_spread_positions(size, int(count), rng)
            for size, count in zip(sizes, counts, strict=True)
        ]
        drawn = []
        for start, block in self._iter_blocks():
            strata = self.get_strata(slice(start, start + len(block)))
            strata[excluded[(start <= excluded) & (excluded < start + len(block))] - start] = -1
            for stratum, pending in enumerate(positions):
                members = start + np.flatnonzero(strata == stratum)
                drawn.append(members[pending[pending < len(members)]])
                positions[stratum] = pending[pending >= len(members)] - len(members)
        indices = rng.permutation(np.concatenate(drawn))
        return indices, (expected / np.maximum(sizes, 1))[self.get_strata(indices)]


def _allocate_draws(sizes: Int64, n: int) -> Float64:
    """Return each stratum's expected number of draws: one each if possible, and at most all."""
    equal_count = n / max(int(np.count_nonzero(sizes)), 1)
    expected = np.minimum(sizes, max(min(equal_count, 1), EQUAL_ALLOCATION_FRACTION * equal_count))
    while (remaining := n - expected.sum()) > 1e-9 and (is_open := expected < sizes).any():
        weights = is_open * sizes**ALLOCATION_EXPONENT
        expected = np.minimum(expected + remaining * weights / weights.sum(), sizes)
    return np.asarray(expected)


def _draw_spread_positions(size: int, count: int, rng: np.random.Generator) -> Int64:
    """Draw one position from each of ``count`` runs, so that sites and dates are covered evenly.

    The runs differ in length by one. A random rotation makes all positions equally likely.
    """
    if not count:
        return np.empty(0, np.int64)
    bounds = np.arange(count + 1) * size // count
    return np.asarray((rng.integers(bounds[:-1], bounds[1:]) + rng.integers(size)) % size)


def draw_indices(
    margins: ArrayLike, n: int, rng: np.random.Generator, excluded: Iterable[int] = ()
) -> Int64:
    """Return the indices of up to ``n`` of the ``margins``, over their whole range."""
    strata = Strata(encode_margins(margins))
    return strata.draw_windows(n, rng, np.unique(np.fromiter(excluded, np.int64)))[0]


def append_round(
    table: SampleTable,
    archive: ScoredArchive,
    n: int,
    seed: int,
    cells: dict[str, str],
    fields: dict[str, str],
) -> list[SampleRow]:
    """Draw ``n`` windows of each class into ``table``. Each row gets ``cells`` and ``fields``."""
    latest, new_rows = table.get_latest_row(), []
    round_number = int(latest.design["round"]) + 1 if latest else 1
    stratum_field = f"stratum{round_number}"
    earlier_rows: dict[str, list[tuple[SampleRow, int]]] = {}
    for row in table.rows:
        if (index := archive.find_window(row.filename, row.onset, row.offset)) is not None:
            earlier_rows.setdefault(get_name_key(row.label), []).append((row, index))
    for column, label in enumerate(archive.classes):
        min_exact_code = int(archive.min_exact_codes[column])
        strata = Strata(archive.codes[:, column], min_exact_code)
        earlier = earlier_rows.get(get_name_key(label), [])
        # With the scores in the seed, an adapted model's draws are independent of its verdicts.
        rng = np.random.default_rng([seed, round_number, strata.checksum])
        excluded = np.unique(np.array([index for _, index in earlier], np.int64))
        indices, probabilities = strata.draw_windows(n, rng, excluded)
        if not len(indices):
            continue
        for row, index in earlier:
            row.design[stratum_field] = str(strata.get_strata(index))
        offset = archive.threshold_logits[column]
        thresholds = expit(strata.edges / CODES_PER_LOGIT + offset)
        is_exact = strata.edges >= max(min_exact_code, 1 - MAX_CODE)
        design = Design(
            round_number,
            len(indices),
            archive.key,
            f"{strata.checksum:08x}",
            sum(archive.durations),
            tuple(strata.sizes.tolist()),
            tuple((thresholds * is_exact).tolist()),
            strata.first_detected,
        )
        units = [(name, name) for name in archive.names]
        census = Census(units, strata.count_by_recording(archive.starts)).encode_cells(len(indices))
        scores = expit(strata.codes[indices] / CODES_PER_LOGIT + offset)
        for draw, index in enumerate(indices.tolist()):
            name, start, stop = archive.get_window(index)
            values = {
                "filename": name,
                "onset": f"{start:.3f}",
                "offset": f"{stop:.3f}",
                "label": label,
                "score": f"{scores[draw]:.6f}",
                "sampling_probability": f"{probabilities[draw]:.6g}",
                "census": census[draw],
            }
            position = {"draw": str(draw), stratum_field: str(strata.get_strata(index))}
            row_design = design.to_fields() | fields | position
            new_rows.append(table.append_row(values | cells, row_design))
    return new_rows


def draw_sample(
    detector: FittedDetector,
    recordings: Iterable[Recording],
    path: str | os.PathLike[str],
    n: int = 100,
    classes: Sequence[str] | None = None,
    random_state: Any = 0,
    *,
    min_threshold: float = 1.0,
    root: Path | None = None,
    model_path: Path | None = None,
    progress: Progress | None = None,
    on_error: OnError | None = None,
) -> list[SampleRow]:
    """Do what ``Detector.draw_sample`` describes, and return the new rows.

    File names are relative to ``root``, which is by default the recordings' common directory.
    ``min_threshold`` is as for ``score_archive``.
    """
    n, seed, path = check_integer(n, "n"), resolve_seed(random_state), Path(path)
    if path.suffix.lower() != ".csv":
        raise InputError(f"the sample table must be a .csv file, got {path}")
    if not path.parent.is_dir():
        raise InputError(f"the directory of the sample table does not exist: {path.parent}")
    index_archive = getattr(recordings, "archive", None)
    root, recordings_by_name = _name_recordings(
        recordings,
        root or (index_archive and index_archive.root),
        SampleTable(path, missing_ok=True),
    )
    fields = _get_source_fields(recordings_by_name.values())
    cells = {"model": detector.model_.method}
    for column, target in {"archive": root, "model": model_path}.items():
        if target:
            cells[column] = str(absolute := make_path_absolute(target))
            # Windows has no relative path from one drive to another.
            is_same_drive = absolute.drive == make_path_absolute(path).drive
            relative = os.path.relpath(absolute, path.parent) if is_same_drive else absolute
            fields[f"{column}_path"] = Path(relative).as_posix()
    with score_archive(
        detector, recordings_by_name, classes, min_threshold, progress, on_error
    ) as archive:
        table = SampleTable(path, missing_ok=True)  # It may have gained verdicts during the scan.
        _rebase_filenames(table, root)
        rows = append_round(table, archive, n, seed, cells, fields)
    if exhausted := sorted({*archive.classes} - {row.label for row in rows}):
        message = f"{path} already has every window of {format_list(exhausted)}"
        warnings.warn(message, AedfastWarning, stacklevel=3)
    if rows:
        table.write()
    return rows


def _name_recordings(
    recordings: Iterable[Any], root: Path | None, table: SampleTable
) -> tuple[Path, dict[str, Recording]]:
    """Return the archive's directory, and the distinct recordings by their sorted names in it."""
    recordings_by_path: dict[Path, Recording] = {}
    for recording in check_recordings(recordings):
        if not isinstance(recording, str | os.PathLike):
            raise InputError(
                f"recordings must be paths, which a table can name, got {type(recording).__name__}"
            )
        path = make_path_absolute(Path(recording))
        if isinstance(recording, str | Path) and path.is_dir():
            root = root or path
            recordings_by_path |= {make_path_absolute(p): p for _, p in find_audio(path)}
        else:
            recordings_by_path[path] = recording
    if not recordings_by_path:
        raise InputError("recordings is empty")
    directories = {path.parent for path in recordings_by_path}
    root = Path(os.path.commonpath([*directories, *([make_path_absolute(root)] if root else [])]))
    if (earlier_root := table.find_archive()) and (latest := table.get_latest_row()):
        real_root, real_earlier_root = root.resolve(), earlier_root.resolve()
        if real_root.is_relative_to(real_earlier_root):
            root = [root, *root.parents][len(real_root.parts) - len(real_earlier_root.parts)]
        elif not (
            real_earlier_root.is_relative_to(real_root)
            or _is_copy(earlier_root / latest.filename, root / latest.filename)
        ):
            raise InputError(
                f"{table.path} is a sample of {earlier_root}, and these recordings are in {root}; "
                "draw them into a new table"
            )
    prefix_length = len(str(root).rstrip(os.sep)) + 1
    by_name = {
        str(path)[prefix_length:].replace(os.sep, "/"): recording
        for path, recording in recordings_by_path.items()
    }
    return root, dict(sorted(by_name.items()))


def _rebase_filenames(table: SampleTable, root: Path) -> None:
    """If ``root`` contains the table's archive, make the file names relative to ``root``."""
    earlier_root = table.find_archive()
    if earlier_root and root.resolve() in earlier_root.resolve().parents:
        prefix = earlier_root.resolve().relative_to(root.resolve()).as_posix()
        for row in table.rows:
            row.filename = f"{prefix}/{row.filename}"
            table.set_cell(row.cells, "filename", row.filename)
            table.set_cell(row.cells, "archive", str(root))


def _is_copy(original: Path, other: Path) -> bool:
    return compute_fingerprint(original) == compute_fingerprint(other)


def _get_source_fields(recordings: Iterable[Any]) -> dict[str, str]:
    """Return the channel and the track that all the recordings select."""
    paths = (getattr(recording, "audio", recording) for recording in recordings)
    sources = {(p.channel, p.track) if isinstance(p, AudioPath) else (None, None) for p in paths}
    if len(sources) > 1:
        raise InputError(f"recordings must all select one (channel, track), got {sources}")
    values = zip(("channel", "track"), sources.pop(), strict=True)
    return {name: str(value) for name, value in values if value}
