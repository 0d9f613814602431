"""Everything that reaches the terminal goes through here, so that the user's text stays text."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends the `tee` that reads us, and the run must live on to save. rich would exit."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

# Control characters start escape sequences, and direction overrides reorder what follows them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str = "", style: str = "") -> None:
    console.print(Text(printable(text), style=style))


def fact(label: str, text: str) -> None:
    """One line of a summary: a label in the left column, then the text."""
    console.print(Text.assemble((f"{label:<11}", "bold"), printable(text).replace("\n", "\n" + " " * 11)))


def complain(label: str, text: str) -> None:
    errors.print(Text.assemble((f"{label}: ", "bold red" if label == "error" else "bold yellow"), printable(text)))


@contextmanager
def progress(description: str, total: int | None, completed: int = 0) -> Iterator[Callable[..., None]]:
    """Show a bar that goes away at the end, and yield `update(completed, description=None)`."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    # Steps can be minutes apart; the default window of 30 s would then never give a time left.
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,
        disable=console.quiet or not console.is_terminal,
    ) as bar:
        task = bar.add_task(printable(description), total=total, completed=completed)

        def update(completed: int, description: str | None = None) -> None:
            bar.update(task, completed=completed, description=description and printable(description))

        yield update


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(n_bytes: float) -> str:
    return f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.0f} MB"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"
