"""CSV and TSV as spreadsheets and people write them. Every cell stays the text that it is in the file."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice

from finetune.data.lines import read_lines
from finetune.data.rows import BLANK, HEADING, MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Row, is_blank, plain_name
from finetune.data.sources import File
from finetune.errors import InputError
from finetune.settings import Settings

HEADER_WITHIN_LINES = 30
DELIMITERS = ",;\t|"
_SEVERAL_ROWS = "a quote joins lines that each look like a whole row; save the table as CSV, where quotes are certain"


def read_table(file: File, settings: Settings, columns_used: Callable[[list[str]], int]) -> Iterator[Row]:
    """`columns_used` says how many of a would-be header's names make up an example: 0 if it is no header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = read_lines(file, settings)
    head = list(islice(lines, HEADER_WITHIN_LINES))
    if all(map(is_blank, head)) and all(map(is_blank, lines)):
        return
    above, delimiter = _find_header(head, "\t" + DELIMITERS if file.kind == "tsv" else DELIMITERS, columns_used)
    header = _cells(head[above], delimiter)
    names = [plain_name(name) for name in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{file.label}:{above + 1} has two columns named {twice[0]}", "rename one of them")
    # A space after a delimiter is part of the value, as in " Paris", unless the header is spaced out in the same way.
    spaced = len(header) > 1 and all(name.startswith(" ") for name in head[above].split(delimiter)[1:])
    for number, line in enumerate(head[:above], 1):
        yield Row(number, HEADING if line.strip(delimiter + " ") else BLANK)
    for number, cells in _records(chain(head[above + 1 :], lines), above + 1, delimiter, spaced, file.label):
        if cells == ["```"]:  # the table was copied out of Markdown
            yield Row(number, HEADING)
        elif delimiter == "\t" and not isinstance(cells, BadRow) and _may_be_several_rows(cells, len(header)):
            yield Row(number, BadRow(_SEVERAL_ROWS))
        else:
            yield Row(number, cells if isinstance(cells, BadRow) else _columns(cells, header, delimiter))


def _may_be_several_rows(cells: list[str], width: int) -> bool:
    """Most TSV has no quoting, so a speech that opens on one row and closes on a later one reads as a quoted cell."""
    lines = [line for line in "\t".join(cells).split("\n") if line]
    return min(len(lines), width) > 1 and all(line.count("\t") == width - 1 and line[0] != "\t" for line in lines)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(head: list[str], delimiters: str, columns_used: Callable[[list[str]], int]) -> tuple[int, str]:
    """The index of the header's line, and its delimiter. Without a known header, the widest line stands in."""
    widest = (0, 0, delimiters[0])
    for index, line in enumerate(head):
        delimiter = max(delimiters, key=lambda each: (columns_used(_cells(line, each)), len(_cells(line, each))))
        cells = [cell for cell in _cells(line, delimiter) if cell]
        used = columns_used(cells)
        # One known name could also be a value in a table whose header is unknown. A title is narrower than its table.
        above = max((sum(map(bool, _cells(each, delimiter))) for each in head[:index]), default=0)
        if used > 1 or (used and above < max(len(cells), 2)):
            return index, delimiter
        if min(len(cells), 2) > widest[0]:
            widest = (min(len(cells), 2), index, delimiter)
    return widest[1:]


def _records(lines: Iterator[str], before: int, delimiter: str, spaced: bool, label: str) -> Iterator[Row]:
    latest = ""

    def with_ends() -> Iterator[str]:
        nonlocal latest
        for latest in lines:
            yield latest + "\n"

    reader = csv.reader(with_ends(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    while True:
        number = before + reader.line_num + 1
        try:
            yield Row(number, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            if before + reader.line_num > number:
                raise InputError(
                    f"{label}:{number} opens a quoted cell that is not closed by line {before + reader.line_num}",
                    'put the whole cell in quotes, and double each quote inside it: "She said ""no""."',
                ) from None
            if "field limit" in str(error):
                yield Row(number, BadRow(TOO_LARGE))
            elif delimiter == "\t":  # most programs write TSV with no quoting at all
                yield Row(number, latest.split("\t"))
            else:
                yield Row(number, BadRow("a quoted cell does not end at its closing quote; double the quotes inside"))


def _columns(cells: list[str], header: list[str], delimiter: str) -> object:
    if all(map(is_blank, cells)):
        return BLANK
    if [cell.strip() for cell in cells] == header and len(header) > 1:  # of a second file, joined to the first
        return HEADING
    named = max((index + 1 for index, name in enumerate(header) if name), default=0)
    if not all(map(is_blank, cells[named:])):
        return BadRow(
            f"the row has more cells than the header's {named}; put a cell that holds {delimiter!r} in quotes"
        )
    return {
        name or f"column {index}": cell
        for index, (name, cell) in enumerate(zip(header[:named], chain(cells, [None] * named), strict=False), 1)
    }
