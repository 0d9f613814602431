"""What every file format becomes before it is tokenized, and what can be wrong with it."""

from dataclasses import dataclass
from typing import Any, Literal

Shape = Literal["text", "pair", "chat"]


@dataclass(frozen=True, slots=True)
class Example:
    """Text, a prompt with its completion, or a conversation.

    Messages are dicts with `role` (system, user, assistant or tool) and `content` (always a string).
    An assistant message may have `reasoning` (a string), `weight` (0: not trained) and `tool_calls`:
    `[{"type": "function", "id": optional, "function": {"name": str, "arguments": dict}}]`.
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


@dataclass(frozen=True, slots=True)
class Flag:
    """Something noticed about one row while it was read or tokenized. The check of that name reports it."""

    name: str
    source: str
    detail: str = ""
    tokens: int = 0
