"""JSON Lines and JSON arrays, told apart by their content, since people name either .json or .jsonl."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from finetune.data.json_values import cause_of, decode_at, parse_json
from finetune.data.lines import BOM, decoding, open_text, read_lines
from finetune.data.rows import BLANK, MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Row, is_blank
from finetune.data.sources import File
from finetune.errors import InputError
from finetune.settings import Settings

_CHUNK = 1 << 20
_NOT_SPACE = re.compile(rf"[^\s{BOM}]")


def read_json(file: File, settings: Settings) -> Iterator[Row]:
    with decoding(file, settings) as encoding, open_text(file, encoding) as text:
        scanner = _Scanner(text, file.label)
        if scanner.peek() in ("`", "/", "#"):
            raise InputError(
                f"{file.label}:{scanner.line} is a comment or a Markdown fence, which JSON does not allow",
                "remove such lines",
            )
        if settings.field is not None and file.kind == "json":
            yield from scanner.field(settings.field)
        elif scanner.peek() == "[" or scanner.at_object_of_several_lines(file):
            yield from scanner.values()
        else:
            yield from _json_lines(file, settings)


def _json_lines(file: File, settings: Settings) -> Iterator[Row]:
    for number, line in enumerate(read_lines(file, settings), 1):
        try:
            yield Row(number, BLANK if is_blank(line) else parse_json(line, "the line"))
        except BadRow as error:
            yield Row(number, error)


class _Scanner:
    """Reads JSON one row at a time, counting lines, so that a file may be larger than memory."""

    def __init__(self, file: TextIO, label: str) -> None:
        self.file, self.label = file, label
        self.text, self.at, self.line = "", 0, 1

    def at_object_of_several_lines(self, file: File) -> bool:
        if self.peek() != "{":
            return False
        if file.size <= 2 and file.kind == "json":  # one line, which may be too long to load
            return True
        try:
            return self.text.count("\n", self.at, self._decode()[1]) > 0
        except (json.JSONDecodeError, BadRow):
            return bool(re.match(r"\{[ \t]*\n", self.text[self.at : self.at + 80]))

    def values(self) -> Iterator[Row]:
        """The items of arrays, and objects that simply follow one another."""
        while start := self.peek():
            if start == "[":
                yield from self._items()
            else:
                yield self._row()
            self._take(",")

    def field(self, name: str) -> Iterator[Row]:
        if not self._take("{"):
            raise InputError(f"--field {name}: {self.label} does not hold an object with keys", "leave out --field")
        arrays = []
        while not self._take("}"):
            key = self._row().value
            self._expect(":")
            if self.peek() == "[":
                arrays.append(str(key))
                yield from (row for row in self._items() if key == name)
            else:
                self._row()
            if self.peek() != "}":
                self._expect(",")
        if name not in arrays:
            raise InputError(
                f"--field {name}: {self.label} has no array under that key",
                f"the keys with arrays are {', '.join(arrays[:20])}" if arrays else "leave out --field",
            )
        if self.peek():
            raise self._broken("more follows the object that --field reads", self.line)

    def peek(self) -> str:
        """Move to the next character that is not a space, and give it; "" at the end."""
        while not (match := _NOT_SPACE.search(self.text, self.at)):
            self._move(len(self.text))
            if not self._read_more():
                return ""
        self._move(match.start())
        return match[0]

    def _items(self) -> Iterator[Row]:
        self._expect("[")
        while not self._take("]"):
            yield self._row()
            if self.peek() != "]":
                self._expect(",")

    def _row(self) -> Row:
        self.peek()
        try:
            value, end = self._decode()
        except json.JSONDecodeError as error:
            line = self.line + self.text.count("\n", self.at, error.pos)
            raise self._broken(cause_of(error), line) from None
        except BadRow as error:
            raise InputError(
                f"{self.label}:{self.line}: {error}", "mend that row; if it holds all the rows, name their key: --field"
            ) from None
        row = Row(self.line, value)
        self._move(end)
        return row

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = decode_at(self.text, self.at)
                # A number at the end of the buffer may go on in the next chunk.
                if end < len(self.text) - 2 or not self._read_more():
                    return value, end
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and len(self.text) - self.at > MAX_ROW_CHARACTERS:
                    raise BadRow(TOO_LARGE) from None
                if not cut_off or not self._read_more():
                    raise

    def _read_more(self) -> bool:
        if more := self.file.read(_CHUNK):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def _expect(self, character: str) -> None:
        if not self._take(character):
            raise self._broken(f"Expecting {character!r}" if self.peek() else "the file ends too soon", self.line)

    def _broken(self, cause: str, line: int) -> InputError:
        return InputError(
            f"{self.label}:{line} is not valid JSON: {cause}", "mend that line; no row after it can be read until then"
        )
