"""The time and memory of indexing, of searching, and of detection from an index."""

import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from joblib import cpu_count

import aedfast
from aedfast._core import _runtime
from benchmarks import corpora, data
from benchmarks.harness import (
    format_duration,
    format_number,
    format_table,
    measure_command,
    measure_interleaved,
)
from benchmarks.indexes import get_codes, make_peer_searches, make_query, tile_index

LONG_MIX_HOURS = 22


@contextmanager
def build_temporary_index(mix):
    with tempfile.TemporaryDirectory() as directory:
        yield aedfast.Index.build(mix / "audio", Path(directory, "archive.idx"))


def find_rare_class(long_mix):
    """Return the class that is active for closest to 1% of the time, and that fraction."""
    labels, fractions = aedfast.read_labels(long_mix / "strong.tsv", long_mix / "audio"), Counter()
    for events in labels.events:
        for event in events or ():
            fractions[event.label] += (event.offset - event.onset) / (3600 * LONG_MIX_HOURS)
    return min(fractions.items(), key=lambda item: abs(item[1] - 0.01))


def measure_commands():
    """Run each command on the long mix, with models trained on the 4-hour mix."""
    long_mix = data.make_soundscapes("scapes-22h")
    labels, audio = corpora.read_tags(data.make_soundscapes()), long_mix / "audio"
    rare_class, fraction = find_rare_class(long_mix)
    rows = []
    with build_temporary_index(long_mix) as index:
        file_model, index_model = (index.path.with_name(name) for name in ("a.aed", "b.aed"))
        aedfast.Detector().fit(labels).save(file_model)
        aedfast.Detector().fit(labels, index=index).save(index_model)
        class_option = "--classes", rare_class
        detect_title = f"`detect` of a class that is active {fraction:.1%} of the time"
        commands = {
            "`index`": ("index", audio),
            "`tag`, WAV files": ("tag", file_model, audio),
            "`tag`, the index": ("tag", index_model, index.path),
            f"{detect_title}, WAV files": ("detect", index_model, audio, *class_option),
            "The same, the index": ("detect", index_model, index.path, *class_option),
        }
        for title, arguments in commands.items():
            usage = min(measure_command(*arguments) for _ in range(2))
            rows.append([title, format_duration(usage.seconds), f"{usage.peak_megabytes:.0f} MB"])
        detector = aedfast.load(index_model)
        file_seconds, index_seconds = measure_interleaved(
            lambda: list(detector.scan(corpora.list_recordings(long_mix), classes=[rare_class])),
            lambda: list(detector.scan(index, classes=[rare_class])),
            rounds=2,
        )
        n_bytes = sum(path.stat().st_size for path in index.path.iterdir() if path.suffix != ".aed")
    rows.append(["`Detector.scan` of that class, WAV files", format_duration(file_seconds), ""])
    rows.append(["The same, the index", format_duration(index_seconds), ""])
    caption = f"The index takes {format_number(n_bytes / 1e6 / LONG_MIX_HOURS)} MB per hour."
    return f"{format_table(['22 hours', 'Time', 'Peak memory'], rows)}\n\n{caption}"


def measure_against_peers():
    with build_temporary_index(data.make_soundscapes()) as source:
        index = tile_index(source, source.path.with_name("large.idx"), 1000, 1000)
        query, buffer = make_query(index), np.ones(get_codes(index).nbytes // 4, np.float32)
        functions = {
            "Reading as many bytes": partial(_runtime.sum_values, buffer, cpu_count()),
            "`Index.search`": partial(index.search, [query]),
            **make_peer_searches(index, query),
        }
        times = measure_interleaved(*functions.values(), min_seconds=0.3)
    rows = zip(functions, map(format_duration, times), strict=True)
    return format_table(["1,000 hours", "Time"], rows)


def measure_scaling():
    rows = []
    with build_temporary_index(data.make_soundscapes()) as source:
        clip = source.recordings()[0].path
        for hours, n_files in ((100, 100), (1000, 1000), (1000, 100_000)):
            directory = source.path.with_name(f"{hours}-{n_files}.idx")
            index = tile_index(source, directory, hours, n_files)
            query = make_query(index)
            matches = index.search([query], n=50)
            times = measure_interleaved(
                partial(index.search, [query]),
                partial(index.search, matches[:20], matches[20:]),
                min_seconds=0.1,
            )
            usage = min(measure_command("search", directory, clip) for _ in range(3))
            durations = map(format_duration, [*times, usage.seconds])
            peak = f"{usage.peak_megabytes:,.0f} MB"
            rows.append([f"{hours:,}", f"{n_files:,}", *durations, peak])
    header = ["Hours", "Files", "One example", "Fifty", "`aedfast search`", "Its peak memory"]
    return format_table(header, rows)


TABLES = {"commands": measure_commands, "peers": measure_against_peers, "scaling": measure_scaling}
