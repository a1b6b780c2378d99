"""``aedfast index`` and ``aedfast search``."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, starmap
from pathlib import Path
from typing import Annotated, Any

from click.exceptions import Exit
lazy import numpy as np

import aedfast
from aedfast.cli import terminal
from aedfast.cli.declarations import declare_argument, declare_flag, declare_option
from aedfast.cli.info import format_dataset_size
from aedfast.cli.jobs import ResultJob, select_classes
from aedfast.cli.options import (
    EXIT_PARTIAL_FAILURE,
    Audio,
    EventFlags,
    ExecutionFlags,
    FailureReporter,
    Fmax,
    Fmin,
    IndexFlags,
    Jobs,
    Overwrite,
    SampleRate,
    ScanFlags,
    SourceFlags,
    TableFlags,
    parse_setting,
)
from aedfast.exceptions import AudioError, InputError, LabelError
lazy from aedfast.audio.discovery import (
    AUDIO_SUFFIXES,
    AudioFile,
    find_audio,
    has_audio_suffix,
    make_path_absolute,
    walk_directory,
)
lazy from aedfast.labels.annotations import ANY_CLASS, Labels
lazy from aedfast.labels.columns import TableOptions
lazy from aedfast.labels.reader import load_labels_for_files
lazy from aedfast.labels.tables import TABLE_SUFFIXES, format_list
lazy from aedfast.output.formats import EVENT_FORMATS, Raven
lazy from aedfast.output.writers import ClipWriter, Outcome, save_in_directory
lazy from aedfast.search.archive import Archive
lazy from aedfast.search.index import Index
lazy from aedfast.search.queries import QueryInterval, extract_examples
lazy from aedfast.search.ranking import Match
lazy from aedfast.types import Analysis, Event

IndexDirectory = Annotated[Path, declare_argument("INDEX", "A directory that `index` wrote.")]
Examples = Annotated[
    list[Path],
    declare_argument("EXAMPLE", "A clip of the sound, or a label file with examples."),
]
_MAX_WARNINGS = 10

type ExampleLists = tuple[list[QueryInterval], list[QueryInterval]]
"""The positive and the negative examples."""


def index(
    audio: Audio,
    output: Annotated[Path, declare_option("INDEX", "The directory to write.", "--output", "-o")],
    index_flags: IndexFlags,
    source: SourceFlags,
    work: ExecutionFlags,
    sample_rate: SampleRate = None,
    fmin: Fmin = None,
    fmax: Fmax = None,
    seed: Annotated[int | None, declare_option("N", "Random seed. [default: 0]")] = None,
    settings: Annotated[
        list[str] | None, declare_option("NAME=VALUE", "Any other option of the features.", "--set")
    ] = None,
) -> None:
    """Analyse an archive once, for searching. Run it again to bring the index up to date."""
    options: dict[str, Any] = {"sample_rate": sample_rate, "fmin": fmin, "fmax": fmax}
    options["random_state"] = seed
    for name, value in map(parse_setting, settings or ()):
        if options.get(name) is not None:
            raise InputError(f"{name} is given twice: as {options[name]} and as {value}")
        options[name] = value
    failures, start_time = FailureReporter(), time.perf_counter()
    recordings: list[Any] = source.make_recordings(audio)
    with terminal.show_progress() as progress:
        keywords: dict[str, Any] = work.get_params() | {"progress": progress, "on_error": failures}
        keywords |= {"audio": index_flags.archive, "features": index_flags.import_function()}
        if reserved := options.keys() & {*keywords, "path", "recordings"}:
            raise InputError(f"--set does not take {reserved.pop()}")
        built = aedfast.Index.build(recordings, output, **keywords, **options)
    counts = built.changes._asdict()
    warnings = counts.pop("notes")
    for warning in warnings[:_MAX_WARNINGS]:
        terminal.print_message(f"warning: {warning}")
    if (n_omitted := len(warnings) - _MAX_WARNINGS) > 0:
        terminal.print_message(f"warning: there are {n_omitted:,} more such warnings")
    summary = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    terminal.print_message(f"Indexed in {time.perf_counter() - start_time:.1f} s: {summary}.")
    terminal.print_line(f"{output} holds {format_dataset_size(built.describe())}.")
    failures.exit_if_any()


def search(
    index_directory: IndexDirectory,
    examples: Examples,
    index_flags: IndexFlags,
    table_flags: TableFlags,
    n: Annotated[int, declare_option("N", "The matches to list for each class.", "-n", min=1)] = 20,
    unlike: Annotated[
        list[Path] | None, declare_option("EXAMPLE", "A clip or a label file of sounds to exclude.")
    ] = None,
    per_recording: Annotated[
        int | None, declare_option("N", "The most matches in one recording.", min=1)
    ] = None,
    classes: Annotated[
        list[str] | None, declare_option("A,B", "Search only for these classes of the label file.")
    ] = None,
    output: Annotated[
        str | None,
        declare_option("PATH", "The results. [default: standard output]", "--output", "-o"),
    ] = None,
    format_name: Annotated[
        str | None,
        declare_option(
            "NAME", "tsv, csv, jsonl, raven, audacity or vtt. [default: by suffix]", "--format"
        ),
    ] = None,
    clips: Annotated[
        Path | None, declare_option("DIRECTORY", "Also cut each match out as audio.")
    ] = None,
    clock: Annotated[bool, declare_flag("Add clock times.", "--clock")] = False,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Find the sounds in an index that are most like the examples, best first."""
    formats = {name: writer for name, writer in EVENT_FORMATS.items() if not writer.needs_timeline}
    flags, events = ScanFlags(output, overwrite=overwrite), EventFlags(clips=clips, clock=clock)
    job = SearchJob(formats, format_name, flags, events)
    archive_index = index_flags.open_index(index_directory, n_threads=jobs)
    by_class = read_examples(
        archive_index, examples, unlike or [], table_flags.make_table_options(), classes
    )
    matches = {
        name: archive_index.search(*lists, n, per_recording) for name, lists in by_class.items()
    }
    job.write_matches(archive_index, matches, [*examples, *(unlike or [])])


def _read_index_labels(index: Index, tables: Sequence[Path], options: TableOptions) -> Labels:
    """Read labels of the index's recordings, and of any audio beside or below the label files."""
    paths = {recording.name: Path(recording.path) for recording in index.recordings()}
    indexed = [*starmap(AudioFile, paths.items())]
    renames = index.archive.snapshot.current_names
    aliases = [AudioFile(old, paths[new]) for old, new in renames.items() if old not in paths]
    directories = dict.fromkeys(make_path_absolute(table).parent for table in tables)

    def read_labels(files: list[AudioFile], other_paths: Iterable[Path]) -> Labels:
        others = [AudioFile(str(path), path) for path in sorted({*other_paths} - {*paths.values()})]
        return load_labels_for_files([*tables], files + others, options)

    children = chain.from_iterable(directory.glob("[!.]*") for directory in directories)
    siblings = [path for path in children if has_audio_suffix(path.name)]
    with suppress(LabelError):
        return read_labels(indexed, siblings)
    with suppress(LabelError):  # the labels may be older than the recordings' current names
        return read_labels(indexed + aliases, siblings)
    # A recursive walk can be slow, so it comes last.
    descendants = (
        root / name for root in directories for name in walk_directory(root, AUDIO_SUFFIXES)
    )
    return read_labels(indexed, descendants)


def _split_clips_and_tables(paths: Sequence[Path]) -> tuple[list[QueryInterval], list[Path]]:
    """Return the clips, including those in directories, and the label files."""
    clips, tables = [], []
    for path in paths:
        if path.suffix.lower() in TABLE_SUFFIXES:
            tables.append(path)
        elif path.is_dir():
            clips += [QueryInterval(file.path) for file in find_audio(path)]
        else:
            clips.append(QueryInterval(path))
    return clips, tables


def read_examples(
    index: Index,
    like: Sequence[Path],
    unlike: Sequence[Path],
    options: TableOptions,
    classes: list[str] | None = None,
) -> dict[str, ExampleLists]:
    """Return each class's examples. Without label files, the first clip names the only class."""
    clips, tables = _split_clips_and_tables(like)
    excluded, excluded_tables = _split_clips_and_tables(unlike)
    if excluded_tables:
        excluded_labels = _read_index_labels(index, excluded_tables, options)
        for name in _list_classes(excluded_labels):
            excluded += extract_examples(excluded_labels, name)[0]
    labels = _read_index_labels(index, tables, options) if tables else None
    names = _list_classes(labels) if labels else []
    if not (names or clips):
        raise InputError(f"no sound is marked as present in {', '.join(map(str, tables))}")
    if not names and labels:  # all the verdicts are negative
        names = sorted(set(chain.from_iterable(labels.unchecked)) - {ANY_CLASS})
    names = names or [make_path_absolute(like[0]).stem]
    names = select_classes(classes, names, "the examples have") if classes else names
    if clips and len(names) > 1:
        raise InputError(f"choose the clips' class with --classes, from: {', '.join(names)}")
    examples = {}
    for name in names:
        positives, negatives = extract_examples(labels, name) if labels else ([], [])
        examples[name] = clips + positives, excluded + negatives
    return examples


def _list_classes(labels: Labels) -> list[str]:
    return sorted(set(chain.from_iterable(labels.tags)))


class SearchJob(ResultJob):
    """Writes matches. There is no status file, since a search analyses no recording."""

    has_status_file = False

    def write_matches(
        self, index: Index, matches: Mapping[str, list[Match]], inputs: list[Path]
    ) -> None:
        """Write each class's matches, best first. A Raven table is grouped by file."""
        archive, output = index.archive, self.output
        channel = archive.snapshot.settings["options"].get("channel", 1)
        form = self.format_class([*matches], archive.band, channel, self.events.clock)
        self.result_format = form
        by_match = [
            _make_outcome(archive, name, match) for name in matches for match in matches[name]
        ]
        by_file: dict[AudioFile, Analysis] = {}
        for file, analysis in by_match:
            by_file.setdefault(file, replace(analysis, events=[])).events.extend(analysis.events)
        files = [*by_file]
        inputs = [*inputs, index.path, *(file.path for file in files)]
        with self.open_state("search", files, inputs) as state:
            outcomes: Iterable[Outcome] = by_file.items()
            if clips := self.events.clips:
                audio = [archive.select_channel(file.path) for file in files]
                writer = ClipWriter(clips, files, audio, state, range(len(files)))
                outcomes = writer.write_clips(outcomes)
            if output and self.is_directory:
                outcomes = save_in_directory(output, form, files, outcomes, state)
            warnings = [warning for outcome in outcomes for warning in _list_warnings(*outcome)]
            groups = by_file.items() if isinstance(form, Raven) else by_match
            rows = starmap(form.encode_recording, groups)
            if output is None:
                terminal.write_result(form.encode_header() + b"".join(rows))
            elif not self.is_directory:
                with state.write_file(output) as table:
                    table.write(form.encode_header() + b"".join(rows))
        entries = filter(None, (archive.find_entry(file.path) for file in files))
        changed = [entry.name for entry in entries if archive.has_changed(entry)]
        if changed:
            warnings.append(f"changed since they were indexed: {format_list(changed, 3)}")
        for warning in warnings:
            terminal.print_message(f"warning: {warning}")
        if output:
            file_count = terminal.format_count(len(files), "file")
            terminal.print_message(f"Wrote {output}, with matches in {file_count}.")
        if warnings:
            raise Exit(EXIT_PARTIAL_FAILURE)


def _make_outcome(archive: Archive, label: str, match: Match) -> tuple[AudioFile, Analysis]:
    entry, empty = archive.find_entry(match.path), np.empty(0)
    assert entry
    events = [Event(match.onset, match.offset, label, match.score)]
    analysis = Analysis(entry.seconds, empty, empty, empty > 0, events, None, ())
    return AudioFile(entry.name, Path(match.path)), analysis


def _list_warnings(file: AudioFile, outcome: Analysis | AudioError) -> list[str]:
    causes = [outcome.cause] if isinstance(outcome, AudioError) else outcome.notes
    return [f"{file.path}: {cause}" for cause in causes]
