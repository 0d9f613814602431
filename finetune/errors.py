"""The ways in which a command ends badly without a traceback."""

import difflib
from collections.abc import Iterable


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


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number


def first_line(error: BaseException) -> str:
    """A library's exception as one line, for a message of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def suggestion(word: str, known: Iterable[str]) -> str | None:
    """A fix for a misspelt word, if a known one is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"did you mean {close[0]}?" if close else None
