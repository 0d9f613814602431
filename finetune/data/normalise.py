"""One row of columns becomes an Example, or a BadRow that says why not."""

from typing import Any

from finetune.data.columns import SYSTEM_KEYS, Columns, Template
from finetune.data.example import Example
from finetune.data.json_values import as_typed, strings_in
from finetune.data.messages import REASONING_KEYS, Message, as_list, conversation, read_messages, read_tools
from finetune.data.rows import BadRow, is_blank


def normalise(source: str, row: dict[str, Any], columns: Columns, ignored: set[str]) -> Example:
    """`row` has plain names as its keys. The unused keys of its messages are added to `ignored`."""
    for name in columns.needed:
        if name not in row:
            raise BadRow(f"the column {name} is missing")
    extras = {name: row[name] for name in columns.optional if not _is_absent(row.get(name))}
    system = _merged(extras, SYSTEM_KEYS) if extras else ""
    tools = read_tools(extras.get("tools", extras.get("functions"))) if extras else ()
    if columns.completion is None:
        messages = read_messages(row[columns.needed[0]], columns.needed[0], ignored)
    elif _holds_messages(row, columns.prompt) or _holds_messages(row, columns.completion):
        messages = _prompt_and_reply(row, columns.prompt, columns.completion, ignored)
    elif columns.prompt is None:
        text = _filled(columns.completion, row)
        return Example(source, "text", text=text, passed_over=_passed_over(row, columns, text))
    else:
        # Alpaca's input is the material that its instruction is about, and may stand without one.
        material = [_cell(extras, name) for name in ("input", "context") if name in extras]
        alone = material and is_blank(row[columns.needed[0]])
        prompt = "\n\n".join(material if alone else [_filled(columns.prompt, row), *material])
        completion = _filled(columns.completion, row)
        reasoning = _reasoning(row, extras, columns.reasoning)
        if not tools and "history" not in extras:
            bare = not columns.prompt.typed_by_user and columns.needed[:2] != ("prompt", "completion")
            passed_over = _passed_over(row, columns, prompt)
            return Example(source, "pair", "", prompt, completion, reasoning, system, bare, passed_over=passed_over)
        reply = {"role": "assistant", "content": completion} | ({"reasoning": reasoning} if reasoning else {})
        messages = [*_history(extras.get("history"), ignored), {"role": "user", "content": prompt}, reply]
    return Example(source, "chat", messages=conversation(messages, system), tools=tools)


def _passed_over(row: dict[str, Any], columns: Columns, text: str) -> str:
    """Converted data often keeps its first columns beside the text that was made of them."""
    for name in columns.telling:
        if name in row and any(each.strip() not in text for each in strings_in(row[name]) if each != "[]"):
            return name
    return ""


def _is_null(value: Any) -> bool:
    return value is None or value != value  # pandas writes a missing value as NaN


def _is_absent(value: Any) -> bool:
    return is_blank(value) or _is_null(value) or value in ([], "[]")


def _cell(row: dict[str, Any], name: str, nested: bool = False) -> str:
    value = row[name]
    if isinstance(value, str):
        return value
    if _is_null(value):
        raise BadRow(f"{name} is null")
    if isinstance(value, list | dict) and not nested:
        kind = "a list" if isinstance(value, list) else "an object"
        raise BadRow(f"{name} is {kind}, not text; {{{name}}} in --prompt or --completion writes it as JSON")
    return as_typed(value)


def _filled(template: Template, row: dict[str, Any]) -> str:
    pieces = list(template.pieces)
    pieces[1::2] = cells = [_cell(row, name, template.typed_by_user) for name in template.columns]
    if cells and all(map(is_blank, cells)):
        raise BadRow(f"{template.columns[0]} is empty")
    return "".join(pieces)


def _merged(extras: dict[str, Any], synonyms: tuple[str, ...]) -> str:
    return "\n".join(dict.fromkeys(_cell(extras, name) for name in synonyms if name in extras))


def _reasoning(row: dict[str, Any], extras: dict[str, Any], template: Template | None) -> str:
    if template is None:
        return _merged(extras, REASONING_KEYS)
    absent = template.columns and all(_is_absent(row[name]) for name in template.columns)
    return "" if absent else _filled(template, row)


def _holds_messages(row: dict[str, Any], template: Template | None) -> bool:
    value = row[template.pieces[1]] if template and template.pieces[::2] == ("", "") else None
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def _prompt_and_reply(
    row: dict[str, Any], prompt: Template | None, completion: Template, ignored: set[str]
) -> list[Message]:
    """A prompt or a completion that is itself a conversation. Assistant turns in the prompt are not trained."""

    def messages(template: Template, role: str) -> list[Message]:
        if _holds_messages(row, template):
            return read_messages(row[template.columns[0]], template.columns[0], ignored)
        return [{"role": role, "content": _filled(template, row)}]

    asked, replies = messages(prompt, "user") if prompt else [], messages(completion, "assistant")
    if replies[: len(asked)] == asked:  # preference data repeats the prompt in each of its conversations
        replies = replies[len(asked) :]
    as_context = {"weight": 0, "in_prompt": True}
    return [each | as_context if each["role"] == "assistant" else each for each in asked] + replies


def _history(value: Any, ignored: set[str]) -> list[Message]:
    """Alpaca's earlier turns: [[question, answer], ...]."""
    turns = as_list(value, "history")
    if all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
    return read_messages(turns, "history", ignored)
