"""The exceptions and warnings of the public API."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class AedfastError(Exception):
    """An error that the user can correct. The message names the cause."""


class InputError(AedfastError, ValueError):
    """An array, an option or a training set that cannot be used."""


class AudioError(AedfastError, ValueError):
    """One recording cannot be read. Other recordings are not affected.

    ``path`` is the recording's, or None for an array. The message is the path and the ``cause``.
    """

    def __init__(self, recording: object, cause: str) -> None:
        self.path = os.fspath(recording) if isinstance(recording, str | os.PathLike) else None
        self.cause = cause
        super().__init__(self.path, cause)

    def __str__(self) -> str:
        return f"{'the array' if self.path is None else self.path}: {self.cause}"


class LabelError(AedfastError, ValueError):
    """Labels are unreadable or ambiguous, or do not match the audio."""


class ModelFileError(AedfastError, ValueError):
    """A model file is damaged, foreign, or from a newer release."""


class WrongKindError(ModelFileError):
    """The file holds an encoder where a detector is expected, or the reverse."""


class AedfastWarning(UserWarning):
    """The operation continued, with a limitation that the user should know."""


class MissingExtra(AedfastError, ImportError):
    """An optional package is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block into an error that names ``extra``."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"this needs {error.name}, which comes with the extra {extra!r}; "
            f'in aedfast\'s source directory, run: pip install ".[{extra}]"'
        ) from error
