"""Printing. Results go to standard output; messages and progress go to standard error."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TextIO

lazy from rich import progress
lazy from rich.cells import cell_len
lazy from rich.console import Console

# A file name or a label could otherwise move the cursor, or retitle the window.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_EXIT_BROKEN_PIPE = 141  # what a shell reports for SIGPIPE


def _escape_text(text: str, stream: TextIO) -> str:
    text = _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@contextmanager
def _guard_stdout() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        with suppress(OSError):  # or Python would try again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # as after `| head`
            sys.exit(_EXIT_BROKEN_PIPE)
        raise OSError(error.errno, error.strerror, "standard output") from None


def print_line(line: str = "") -> None:
    """Print one line to standard output."""
    with _guard_stdout():
        print(_escape_text(line, sys.stdout))


def print_message(line: str) -> None:
    """Print one line to standard error."""
    print(_escape_text(line, sys.stderr), file=sys.stderr)


def write_result(data: bytes) -> None:
    """Write rows to standard output: unchanged to a file or a pipe, and escaped to a terminal."""
    with _guard_stdout():
        if sys.stdout.isatty():
            for line in data.decode(errors="surrogateescape").splitlines():
                print("\t".join(_escape_text(cell, sys.stdout) for cell in line.split("\t")))
        else:
            sys.stdout.buffer.write(data)


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours."""
    unit_seconds, unit = (
        (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 60 else (1, "s")
    )
    return f"{seconds / unit_seconds:,.1f} {unit}"


def format_count(count: int, noun: str) -> str:
    """Return ``1 recording`` or ``2 recordings``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], *, text_columns: int = 1
) -> None:
    """Print ``text_columns`` left-aligned columns, then right-aligned ones. Cells never wrap."""
    lines = [[_escape_text(cell, sys.stdout) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for column, (cell, width) in enumerate(zip(line, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            cells.append(cell + padding if column < text_columns else padding + cell)
        print_line("  ".join(cells).rstrip())


@contextmanager
def show_progress(*, enabled: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Yield a ``Progress`` callback, which draws a bar per stage on a terminal only."""
    if not (enabled and sys.stderr.isatty()):
        yield lambda stage, done, total: None
        return
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    tasks: dict[str, progress.TaskID] = {}

    def update_progress(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total)

    with bars:
        yield update_progress
