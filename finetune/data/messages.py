"""OpenAI and ShareGPT conversations, brought into the one form that Example describes."""

from typing import Any

from finetune.data.json_values import as_typed, parse_json
from finetune.data.rows import BadRow, is_blank, plain_name

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_KEYS = {"role", "from", "content", "value", *_WEIGHT_KEYS}
_KEYS_OF = {
    "system": _KEYS,
    "user": _KEYS,
    "assistant": _KEYS | {"tool_calls", "function_call", *REASONING_KEYS},
    "tool": _KEYS | {"name", "tool_call_id"},
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(value: Any, column: str, ignored: set[str]) -> list[Message]:
    """The keys that have a value but no use are added to `ignored`."""
    messages = []
    for number, raw in enumerate(as_list(value, column), 1):
        try:
            messages.append(_message(raw, ignored))
        except BadRow as error:
            raise BadRow(f"message {number} of {column}: {error}") from None
    return messages


def conversation(messages: list[Message], system: str) -> tuple[Message, ...]:
    """The messages with the row's system prompt, if they have something to train."""
    if not any(each["role"] == "assistant" and each.get("weight") != 0 for each in messages):
        untrained = any(each["role"] == "assistant" for each in messages)
        raise BadRow("every assistant turn has weight 0" if untrained else "the conversation has no assistant turn")
    if system and messages[0]["role"] != "system":
        return {"role": "system", "content": system}, *messages
    if system and messages[0]["content"] != system:
        raise BadRow("the system column and the first message give different system prompts")
    return tuple(messages)


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    tools = []
    for tool in as_list(value, "tools"):
        tool = parse_json(tool, "a tool") if isinstance(tool, str) else tool
        tools.append({"type": "function", "function": _function(tool, "a tool")})
    return tuple(tools)


def as_list(value: Any, what: str) -> list[Any]:
    """A list, also where a table or an export keeps it as JSON in a string."""
    if is_blank(value):
        return []
    value = parse_json(value, what) if isinstance(value, str) else value
    if not isinstance(value, list | dict):
        raise BadRow(f"{what} is not a list")
    return value if isinstance(value, list) else [value]


def _message(raw: Any, ignored: set[str]) -> Message:
    if not isinstance(raw, dict):
        raise BadRow("it is not an object with a role and content")
    raw = {plain_name(key): value for key, value in raw.items() if value is not None}
    speaker = raw.get("role", raw.get("from"))
    role = ROLES.get(plain_name(str(speaker)))
    if role is None:
        found = "it has no role" if speaker is None else f"its role is {str(speaker)[:40]!r}"
        raise BadRow(f"{found}; the roles are system, user, assistant and tool")
    if not _KEYS_OF[role].issuperset(raw):
        ignored.update(key for key in raw.keys() - _KEYS_OF[role] if raw[key] not in ("", []))
    content = raw.get("content", raw.get("value"))
    if role == "assistant":
        if plain_name(speaker).endswith("_call"):
            return _reply({**raw, "tool_calls": content}, None)
        return _reply(raw, content)
    if content is None:
        raise BadRow("its content is missing or null")
    if role != "tool":
        if is_blank(text := _text(content)) and role == "user":
            raise BadRow("the user's message is empty")
        return {"role": role, "content": text}
    is_data = isinstance(content, dict) or (isinstance(content, list) and not (content and all(map(_is_text, content))))
    names = {key: as_typed(raw[key]) for key in ("name", "tool_call_id") if key in raw}
    return {"role": role, "content": as_typed(content) if is_data else _text(content), **names}


def _reply(raw: dict[str, Any], content: Any) -> Message:
    thoughts = [_text(raw[key]) for key in REASONING_KEYS if not is_blank(raw.get(key))]
    if isinstance(content, list):
        thinking = [part for part in content if isinstance(part, dict) and part.get("type") in REASONING_KEYS]
        thoughts += [_text(part.get(part["type"]) or part.get("text") or "") for part in thinking]
        content = [part for part in content if part not in thinking]
    message: Message = {"role": "assistant", "content": "" if content is None else _text(content)}
    if any(thoughts):
        message["reasoning"] = "\n".join(dict.fromkeys(thoughts))
    if calls := as_list(raw.get("tool_calls") or raw.get("function_call"), "the tool call"):
        message["tool_calls"] = [_call(call) for call in calls]
    weight = next((raw[key] for key in _WEIGHT_KEYS if key in raw), 1)
    if weight not in (0, 1, "0", "1"):
        raise BadRow(f"its weight is {as_typed(weight)[:40]}, and only 0 and 1 have a meaning")
    if weight in (0, "0"):
        message["weight"] = 0
    elif is_blank(message["content"]) and not calls:
        raise BadRow("the assistant's reply is " + ("missing or null" if content is None else "empty"))
    return message


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, float) and content != content:
        raise BadRow("its content is NaN")
    if not isinstance(content, list | dict):
        return as_typed(content)
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        if not (isinstance(part, str) or _is_text(part)):
            kind = part.get("type") if isinstance(part, dict) else None
            raise BadRow(
                f"its content has a part {f'of type {kind}' if kind else 'with no text'}; only text is trained"
            )
    return "".join(part if isinstance(part, str) else part["text"] for part in parts)


def _function(value: Any, what: str) -> dict[str, Any]:
    """The named function, whether or not it is wrapped as {"type": "function", "function": ...}."""
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f"{what} has no function name")
    return {key: item for key, item in function.items() if (key, item) != ("type", "function")}


def _call(call: Any) -> dict[str, Any]:
    function = _function(call, "a tool call")
    arguments = next((function[key] for key in ("arguments", "parameters", "args", "input") if key in function), None)
    if is_blank(arguments):
        arguments = {}
    elif isinstance(arguments, str):
        arguments = parse_json(arguments, f"the arguments string of {function['name']}")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {function['name']} are not an object")
    identity = {} if is_blank(call.get("id")) else {"id": as_typed(call["id"])}
    return {"type": "function", **identity, "function": {"name": function["name"], "arguments": arguments}}
