"""The ``aedfast`` command.

The modules in this package import the library lazily, so that ``--help`` loads none of it.
"""

import atexit
import gc
import logging
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

import click

import aedfast
from aedfast.cli import (
    crossval,
    demo,
    detect,
    encode,
    estimate,
    evaluate,
    indexes,
    info,
    rank_features,
    report,
    review,
    terminal,
    train,
)
from aedfast.cli.declarations import make_command
from aedfast.cli.options import EXIT_ERROR
from aedfast.exceptions import AedfastError, AedfastWarning

# The errors that a failed allocation causes while a thread starts or a library loads.
_OUT_OF_MEMORY_MESSAGES = ("can't start new thread", "failed to map segment", "bad_alloc")

COMMANDS: tuple[Callable[..., None], ...] = (
    demo.demo,
    train.train,
    detect.tag,
    detect.detect,
    estimate.sample,
    estimate.estimate,
    indexes.index,
    indexes.search,
    review.review,
    encode.encode,
    evaluate.evaluate,
    crossval.crossval,
    report.report,
    rank_features.rank_features,
    info.info,
)


class _OrderedGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands in workflow order. Click's default is alphabetical."""
        return [*self.commands]


@click.group(
    cls=_OrderedGroup,
    commands=[*map(make_command, COMMANDS)],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(aedfast.__version__, message="aedfast %(version)s", help="Show the version.")
def app() -> None:
    """Learn to find sounds in recordings from tags on whole files. Start with: aedfast demo"""


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Raise ``SystemExit`` on SIGTERM and SIGHUP, so that temporary files are removed."""
    with ExitStack() as stack:
        for name in ("SIGTERM", "SIGHUP"):
            signal_number = getattr(signal, name, None)
            can_catch = threading.current_thread() is threading.main_thread()
            if (
                signal_number and can_catch and signal.getsignal(signal_number) == signal.SIG_DFL
            ):  # not nohup
                signal.signal(signal_number, lambda signal_number, _: sys.exit(128 + signal_number))
                stack.callback(signal.signal, signal_number, signal.SIG_DFL)
        yield


def _has_no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command, and exit with 0 (done), 1 (some files failed) or 2 (nothing was done)."""
    gc.set_threshold(100_000)  # imports make many objects, and hardly any garbage
    atexit.register(gc.freeze)  # the collections at exit would take longer than a search
    for name in ("distributed.client", "distributed.batched"):  # we report a lost scheduler
        logging.getLogger(name).addFilter(_has_no_traceback)
    with warnings.catch_warnings(), _exit_on_signals():
        warnings.simplefilter("always", AedfastWarning)
        print_once = cache(terminal.print_message)  # every fold would repeat the same warnings
        warnings.showwarning = lambda message, *_, **__: print_once(f"warning: {message}")
        try:
            app(arguments, prog_name="aedfast")
        except AedfastError as error:
            terminal.print_message(f"error: {error}")
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            terminal.print_message(f"error: {prefix}{error.strerror or error}")
        except Exception as error:  # Python's own status, 1, would mean that only some files failed
            if isinstance(error, MemoryError) or any(
                message in str(error) for message in _OUT_OF_MEMORY_MESSAGES
            ):
                terminal.print_message(
                    "error: out of memory; free some, or use fewer threads with --jobs"
                )
            else:
                traceback.print_exc()
    sys.exit(EXIT_ERROR)
