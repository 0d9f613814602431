"""A row as a reader hands it over, and the limits on what one row may hold."""

from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_ROW_CHARACTERS = 10_000_000
MAX_DEPTH = 64
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"


class BadRow(Exception):
    """One row cannot be used. The text is the cause; the other rows are still read."""


@dataclass(frozen=True)
class NotData:
    """A line that is counted, but was never meant as an example."""

    reason: str


BLANK = NotData("blank")
HEADING = NotData("heading")


class Row(NamedTuple):
    number: int  # the line on which it starts, or its place in a table, from 1
    value: Any  # text, a dict of columns, a BadRow or NotData


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and (not value or value.isspace()))


def plain_name(column: str) -> str:
    """Column names match whatever their case and the spaces around them."""
    return column.strip().casefold()
