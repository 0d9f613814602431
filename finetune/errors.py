"""The ways in which a command ends badly without a traceback."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

# In the words of the system, and of torch.save, which does not pass them on.
_FULL_DISK = re.compile(
    "No space left|quota exceeded|File too large|not enough space|failed writing file|unexpected pos"
)


class Failure(Exception):
    """Something that the user can act on: what happened, and what to do about it."""

    exit_code = 1

    def __init__(self, message: str, fix: str) -> None:
        super().__init__(message, fix)
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message}\n  fix: {self.fix}"


class InputError(Failure):
    """The input is wrong, or a check failed."""

    exit_code = 2


class OutOfMemory(Failure):
    """In mid-run, with lighter settings left for the next start. Only a launcher ever sees the exit code."""

    exit_code = 75  # EX_TEMPFAIL


class PeerLost(Failure):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"another process of this run has stopped: {cause}",
            "see its own message, if it left one; the same command resumes the run",
        )
        self.args = (cause,)  # as it is pickled


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run. `saved`: a checkpoint of its last step was taken first."""

    def __init__(self, signal_number: int, saved: bool = True) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number
        self.saved = saved


@contextmanager
def full_disk_explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Failure) or not _FULL_DISK.search(str(error)):
            raise
        raise Failure(
            f"the disk is full at {folder}; no earlier checkpoint is lost",
            "free some space and run the same command, or move the folder and give its new place as --output-dir",
        ) from None


def first_line(error: BaseException) -> str:
    """A library's exception as one line, for a message of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def suggestion(word: str, known: Iterable[str]) -> str | None:
    """A fix for a misspelt word, if a known one is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"did you mean {close[0]}?" if close else None
