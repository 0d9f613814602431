"""Files as numbered lines, and .txt files as examples.

Lines come from the text loader of `datasets`, whose JSON and CSV loaders rewrite values and lose the line. So those
formats are parsed from these lines too.
"""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TextIO

from datasets import IterableDataset

from finetune.data.arrow import stream
from finetune.data.escapes import not_a_newline, unescape
from finetune.data.rows import BLANK, MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Row, is_blank
from finetune.data.sources import File, is_gzip, open_bytes
from finetune.errors import InputError
from finetune.settings import Settings

BOM = "\ufeff"
_ENCODING_FIX = "save it as UTF-8, or name its encoding, such as --encoding cp1252 or --encoding utf-16"


def read_lines(file: File, settings: Settings) -> Iterator[str]:
    """Without their ends. Only LF, CRLF and CR end a line."""
    with decoding(file, settings) as encoding:
        for line in _lines(file, encoding):
            yield line.removeprefix(BOM)  # files that were joined together have one at the start of each


def _lines(file: File, encoding: str) -> Iterator[str]:
    path = Path(file.content)
    if is_gzip(path):  # the loader would ignore the encoding, and fail on brackets in the name
        with open_text(file, encoding) as text:
            yield from (line.removesuffix("\n") for line in text)
    else:
        loaded = stream(IterableDataset.from_text, path, encoding=encoding, chunksize=1 << 20)
        for batch in loaded.with_format("arrow").iter(1000):
            yield from batch["text"].to_pylist()


def open_text(file: File, encoding: str, errors: str = "strict") -> TextIO:
    return io.TextIOWrapper(open_bytes(Path(file.content)), encoding=encoding, errors=errors)


@contextmanager
def decoding(file: File, settings: Settings) -> Iterator[str]:
    """Yield the file's encoding, and turn a failure to decode it into a message with the line."""
    encoding = settings.encoding or "utf-8"
    try:
        start = open_text(file, encoding)
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a text encoding", _ENCODING_FIX) from None
    try:
        with start:
            if "\0" in start.read(2):
                raise InputError(f"{file.label}:1 is not {encoding} text: it holds NUL characters", _ENCODING_FIX)
        yield encoding
    except UnicodeError as error:
        where = f"{file.label}:{_undecodable_line(file, encoding)}"
        raise InputError(f"{where} is not {encoding} text: {getattr(error, 'reason', error)}", _ENCODING_FIX) from None


def _undecodable_line(file: File, encoding: str) -> int:
    number = 1
    try:
        with open_text(file, encoding, "surrogateescape") as text:
            for number, line in enumerate(text, 1):  # noqa: B007
                line.encode()
    except UnicodeError:
        pass
    return number


def read_text(file: File, settings: Settings) -> Iterator[Row]:
    lines = (Row(number, line) for number, line in enumerate(read_lines(file, settings), 1))
    if settings.sample_by == "document":
        yield _joined(lines, file, settings)
    elif settings.sample_by == "paragraph":
        for blank, group in groupby(lines, lambda line: is_blank(line.value)):
            if not blank:
                yield _joined(group, file, settings)
    else:
        for line in lines:
            yield _joined([line], file, settings)


def _joined(lines: Iterable[Row], file: File, settings: Settings) -> Row:
    """One example of these lines, less the blank ones at its start and end."""
    first, size, number = 0, 0, 1
    kept: list[str] = []
    for number, line in lines:
        if not kept and is_blank(line):
            continue
        first = first or number
        size += len(line) + 1
        if size > MAX_ROW_CHARACTERS + 1:
            return Row(first, BadRow(f"{TOO_LARGE}; break it into lines or paragraphs, and see --sample-by"))
        if settings.escapes is None and (found := not_a_newline(line)):
            raise InputError(
                f"{file.label}:{number} holds {found}, which would break if \\n were read as a newline",
                "--escapes none keeps every backslash; --escapes newline reads \\n as a newline and \\\\n as \\n",
            )
        kept.append(line if settings.escapes == "none" else unescape(line))
    while kept and is_blank(kept[-1]):
        kept.pop()
    return Row(first, "\n".join(kept)) if kept else Row(number, BLANK)
