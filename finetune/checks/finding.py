"""What a check is, and what it reports."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from finetune.job import Job
from finetune.settings import Settings

Level = Literal["error", "warning", "note"]

ROWS_KEPT = 50
ROWS_PRINTED = 3
DETAIL_LENGTH = 300


class Row(TypedDict):
    source: str
    detail: str


@dataclass(frozen=True)
class Problem:
    """What a detector returns: how many rows, what is wrong, what to do, and the first of those rows."""

    count: int
    message: str
    fix: str
    rows: list[Row] = field(default_factory=list)
    chosen: bool = False  # a setting of the user's asks for exactly this


@dataclass(frozen=True)
class Finding:
    """Plain JSON values, so that a run record can hold it."""

    name: str
    level: Level
    count: int
    message: str
    fix: str
    rows: list[Row]

    def stops(self, settings: Settings) -> bool:
        return self.level == "error" or (self.level == "warning" and settings.strict)

    def describe(self) -> str:
        """The message and the first rows, without the level or the fix."""
        shown = [
            f"{each['source']} ({each['detail']})" if each["detail"] else each["source"]
            for each in self.rows[:ROWS_PRINTED]
        ]
        if shown and self.count > len(shown):
            shown.append(f"and {self.count - len(shown):,} more")
        separator = ", " if len(", ".join(shown)) < 98 else "\n  "
        return f"{self.message} [{self.name}]" + (f"\n  {separator.join(shown)}" if shown else "")


Detector = Callable[[Job], Problem | None]


@dataclass(frozen=True)
class Check:
    name: str
    level: Level
    doc: str
    detect: Detector
    cached: bool  # it reads all the data, and nothing that can change while the prepared data stays the same
    symptom_of: str | None  # while that check warns, this one would only repeat it


def check(level: Level, cached: bool = False, symptom_of: str | None = None) -> Callable[[Detector], Check]:
    """Make a check of a detector. The function's name is the check's, and its docstring is the manual's entry."""

    def make(detect: Detector) -> Check:
        return Check(detect.__name__.replace("_", "-"), level, inspect.getdoc(detect) or "", detect, cached, symptom_of)

    return make


def row(source: str, detail: str = "") -> Row:
    detail = detail.replace("\n", "\\n")
    return {"source": source, "detail": detail if len(detail) <= DETAIL_LENGTH else detail[:DETAIL_LENGTH] + "…"}


def counted(count: int, one: str, many: str) -> str:
    """`counted(3, "row is", "rows are")` is "3 rows are"."""
    return f"{count:,} {one if count == 1 else many}"
