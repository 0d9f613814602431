"""JSON read exactly: numbers keep their spelling, and no key is lost."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from finetune.data.rows import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_LARGE, BadRow

TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"


class Number(float):
    """A float that remembers how it was typed: 1.50, 1e3."""

    typed: str


def _number(typed: str) -> Number:
    number = Number(typed)
    number.typed = typed
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise BadRow(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} stands twice in one object")
    return result


# Not strict: a tab typed inside a string can only mean a tab.
_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object, strict=False)


def decode_at(text: str, start: int) -> tuple[Any, int]:
    """The value that starts here, or a BadRow, and its end. Raises JSONDecodeError, or BadRow if no end is known."""
    try:
        try:
            value, end = _DECODER.raw_decode(text, start)
        except BadRow as error:
            return error, json.JSONDecoder(strict=False).raw_decode(text, start)[1]
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BadRow("a number has too many digits") from None
    if end - start > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LARGE), end
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH and _too_deep(value):
        return BadRow(TOO_DEEP), end
    return value, end


def parse_json(text: str, what: str) -> Any:
    """One whole value. `what` names it in the BadRow that is raised otherwise."""
    if len(text) > MAX_ROW_CHARACTERS:
        raise BadRow(TOO_LARGE)
    try:
        value, end = decode_at(text, len(text) - len(text.lstrip()))
    except json.JSONDecodeError as error:
        raise BadRow(f"{what} is not valid JSON: {cause_of(error)} at column {error.pos + 1}") from None
    if isinstance(value, BadRow):
        raise value
    if text[end:].strip() not in ("", ","):
        raise BadRow(f"{what} is not valid JSON: more follows the value, at column {end + 1}")
    return value


def cause_of(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 1]
    if found in ("}", "]") and error.doc[max(error.pos - 200, 0) : error.pos].rstrip().endswith(","):
        return f"a comma stands before {found}"
    return error.msg.removesuffix(" at") if found else "it ends too soon"


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def strings_in(value: Any) -> Iterator[str]:
    """The strings among the values of nested JSON."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from strings_in(each)


def as_typed(value: Any) -> str:
    """A value as text: a string as it is, anything else as it stands in JSON."""
    if isinstance(value, bytes):
        raise BadRow("a column holds bytes, not text")
    return _as_json(value) if isinstance(value, dict | list | bool | Number) else str(value)


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(key)}: {_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    return value.typed if isinstance(value, Number) else json.dumps(value, ensure_ascii=False, default=str)
