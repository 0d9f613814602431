"""What every file format becomes before it is tokenized, and what can be wrong with it."""

import json
from dataclasses import dataclass
from typing import Any, Literal

Shape = Literal["text", "pair", "chat"]


@dataclass(frozen=True, slots=True)
class Example:
    """Text, a prompt with its completion, or a conversation.

    Messages are dicts with `role` (system, user, assistant or tool) and `content` (always a string).
    An assistant message may have `reasoning` (a string), `weight` (0: not trained) and `tool_calls`:
    `[{"type": "function", "id": optional, "function": {"name": str, "arguments": dict}}]`.
    Its `in_prompt` says that the weight is not the file's own: the message came from a prompt column.
    A tool message may have `name` and `tool_call_id`. Tools are `{"type": "function", "function": schema}`.
    """

    source: str
    shape: Shape
    text: str = ""
    # A pair. `bare` says that the prompt is a question or instruction as it stands in the file, with
    # nothing to part it from the answer; outside a chat template it then needs a separator.
    prompt: str = ""
    completion: str = ""
    reasoning: str = ""
    system: str = ""
    bare: bool = False
    messages: tuple[dict[str, Any], ...] = ()
    tools: tuple[dict[str, Any], ...] = ()
    passed_over: str = ""  # a column that is not used, though the answer may depend on it

    def content(self) -> str:
        """All that the row holds, in one string: equal for equal rows, wherever they come from."""
        if self.shape != "chat":
            return self.text or "\0".join((self.system, self.prompt, self.reasoning, self.completion))
        values = [*(value for message in self.messages for value in message.values()), *self.tools]
        return "\0".join(value if isinstance(value, str) else _as_json(value) for value in values)

    def texts(self) -> tuple[str, list[str], list[str]]:
        """All the text, for the checks: what is not in a trained reply, those replies, and their reasoning."""
        if self.shape == "text":
            return "", [self.text], []
        if self.shape == "pair":
            prompt = f"{self.system}\n{self.prompt}" if self.system else self.prompt
            return prompt, [self.completion], [self.reasoning] if self.reasoning else []
        context, answers, reasoning = [_as_json(tool) for tool in self.tools], list[str](), list[str]()
        for message in self.messages:
            trained = message["role"] == "assistant" and message.get("weight") != 0
            calls = [call["function"] for call in message.get("tool_calls", ())]
            (answers if trained else context).append(message["content"] + (_as_json(calls) if calls else ""))
            if message.get("reasoning"):
                (reasoning if trained else context).append(message["reasoning"])
        return "\n".join(context), answers, reasoning


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


@dataclass(frozen=True, slots=True)
class Flag:
    """Something noticed about one row while it was read or tokenized. The check of that name reports it."""

    name: str
    source: str
    detail: str = ""
    tokens: int = 0
