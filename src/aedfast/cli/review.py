"""``aedfast review``."""

import os
import sys
import threading
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated
lazy import webbrowser

import aedfast
from aedfast.cli import terminal
from aedfast.cli.declarations import declare_argument, declare_flag, declare_option
from aedfast.cli.options import (
    FailureReporter,
    IndexFlags,
    Jobs,
    Overwrite,
    TableFlags,
    check_model_output,
    prepare_outputs,
)
from aedfast.exceptions import InputError
lazy from aedfast.audio.discovery import make_path_absolute
lazy from aedfast.cli.indexes import read_examples
lazy from aedfast.labels.tables import TABLE_SUFFIXES
lazy from aedfast.output.sample_table import is_sample_table
lazy from aedfast.review.history import ClassExamples
lazy from aedfast.review.search_review import detect_initial_examples, open_review
lazy from aedfast.review.server import LOOPBACK, ReviewApp, bind_loopback
lazy from aedfast.review.session import Review, open_sample_review
lazy from aedfast.search.index import Index

ReviewSource = Annotated[Path, declare_argument("INDEX|SAMPLE", "What `index` or `sample` wrote.")]
ExampleArguments = Annotated[
    list[Path] | None,
    declare_argument(
        "EXAMPLE",
        "A clip of the sound, a label file or a model. With none, the last review continues.",
    ),
]


def review(
    source: ReviewSource,
    index_flags: IndexFlags,
    table_flags: TableFlags,
    examples: ExampleArguments = None,
    verdicts: Annotated[
        Path | None, declare_option("FILE", "The table of verdicts. [default: NAME.verdicts.csv]")
    ] = None,
    output: Annotated[
        Path | None,
        declare_option("FILE", "The model to write. [default: NAME.model.aed]", "--output", "-o"),
    ] = None,
    port: Annotated[
        int, declare_option("N", "The page's port. [default: any]", min=0, max=65535)
    ] = 0,
    browser: Annotated[
        bool, declare_flag("Open the page in a browser, as by default.", "--browser/--no-browser")
    ] = True,
    overwrite: Overwrite = False,
    jobs: Jobs = None,
) -> None:
    """Judge an index's matches or a sample's windows, on a page in your browser."""
    import_module("aedfast.review")  # reports a missing extra before any work is done
    output = output or make_path_absolute(source).with_suffix(".model.aed")
    if output.suffix.lower() != ".aed":
        raise InputError(f"the output {output} must end in .aed")
    opening: AbstractContextManager[Review]
    if source.is_file() or source.suffix.lower() == ".csv":
        if not is_sample_table(source):
            raise InputError(f"{source} is neither an index nor a table that `sample` wrote")
        if verdicts or [path.suffix.lower() for path in examples or ()] not in ([], [".aed"]):
            raise InputError(f"a sample such as {source} takes no --verdicts, and only a model")
        prepare_outputs([output], [source])
        check_model_output(output, overwrite=overwrite)
        opening = open_sample_review(source, index_flags.archive, *examples or ())
    else:
        index = index_flags.open_index(source, n_threads=jobs)
        if not index.root.is_dir():
            raise InputError(
                f"the archive's audio is not in {index.root}; give its directory as --audio"
            )
        table = verdicts or index.path.with_suffix(".verdicts.csv")
        paths = [path for path in examples or () if not (table.exists() and path.samefile(table))]
        prepare_outputs([table, output], [index.path, *paths])
        check_model_output(output, overwrite=overwrite)
        initial = _read_initial_examples(index, paths, index_flags, table_flags)
        opening = open_review(index, table, *initial)
    with bind_loopback(port) as listener, opening as session:
        if session.model_path:  # the history or the sample may have named it
            prepare_outputs([output], [session.model_path])
        app = ReviewApp(session, output, index_flags.import_function(), jobs)
        with app.create_server(listener) as server, suppress(KeyboardInterrupt):
            address = f"http://{LOOPBACK}:{server.port}/"
            terminal.print_message(
                f"Verdicts are saved in {session.table.path}. Ctrl-C ends the review."
            )
            terminal.print_line(f"{address}?token={app.token}")
            if browser and _has_display():  # in a thread, since some browsers block until closed
                url = f"{address}?ticket={app.ticket}"
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            server.serve_forever()


def _has_display() -> bool:
    """Return whether a graphical browser can start. A text browser would occupy the terminal."""
    variables = {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"}
    return sys.platform in ("darwin", "win32") or any(map(os.environ.get, variables))


def _read_initial_examples(
    index: Index, paths: list[Path], index_flags: IndexFlags, table_flags: TableFlags
) -> tuple[dict[str, ClassExamples], Path | None]:
    """Return each class's examples, and the model among ``paths``."""
    model_paths = [path for path in paths if path.suffix.lower() == ".aed"]
    if len(model_paths) > 1:
        raise InputError(f"a review adapts one model, got {', '.join(map(str, model_paths))}")
    other_paths = [path for path in paths if path not in model_paths]
    examples: dict[str, ClassExamples] = {}
    if other_paths:
        by_class = read_examples(index, other_paths, [], table_flags.make_table_options())
        has_tables = any(path.suffix.lower() in TABLE_SUFFIXES for path in other_paths)
        for label, (like, unlike) in by_class.items():
            index.vectors(like[:1])  # an unreadable example fails now, before it is stored
            examples[label if has_tables else table_flags.class_name or label] = ClassExamples(
                like, unlike
            )
    for path in model_paths:
        detector = aedfast.load(path, features=index_flags.import_function())
        detector.n_threads = index.n_threads
        with terminal.show_progress() as progress:
            by_label = detect_initial_examples(detector, index, progress, FailureReporter())
        for label, detections in by_label.items():
            if detections:
                examples[label] = examples.get(label, ClassExamples())._replace(
                    detections=detections
                )
            else:
                terminal.print_message(
                    f"warning: {path} finds no {label!r} in a sample of the archive"
                )
    return examples, next(iter(model_paths), None)
