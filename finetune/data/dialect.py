"""The form in which a template takes messages, and how it ends a turn. Both are found by trying it out."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal

from finetune.data.codec import any_of
from finetune.data.template import Message, Template

OPEN, CLOSE = "<think>", "</think>"
_OUR_KEYS = ("reasoning", "weight", "in_prompt")

# A conversation made of words that no template writes by itself.
ASKED, ANSWER, AGAIN, THOUGHT, VALUE, RESULT = (f"Zq{letter}Zq" for letter in "ABCDEF")
USER: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": ANSWER}
NEXT: Message = {"role": "user", "content": AGAIN}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "zq_tool", "arguments": {"key": VALUE}}}],
}
OUTPUT: Message = {"role": "tool", "content": RESULT}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "zq_tool", "description": "A tool.", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class Dialect:
    content_parts: bool = False  # content is a list of {"type": "text"} parts
    json_arguments: bool = False  # tool arguments are a JSON string
    linked_calls: bool = False  # calls need ids, and results the id and name of their call
    # In a field of the message; in <think> tags in its content; or only behind a prompt that ends in <think>.
    reasoning: Literal["field", "inline", "prompt"] | None = None
    after_reasoning: str = f"\n{CLOSE}\n\n"

    def tidy(self, message: Message) -> Message:
        """Moves reasoning that was typed into a reply to its own field, if the template keeps the two apart."""
        if not self.reasoning or message.get("reasoning") or CLOSE not in message["content"]:
            return message
        content = message["content"].lstrip()
        if self.reasoning == "inline":
            return {**message, "content": content}
        # Replies that were sampled from a prompt ending in <think> have the closing tag alone.
        if not content.startswith(OPEN) and CLOSE not in self.after_reasoning:
            return message
        reasoning, _, content = content.removeprefix(OPEN).partition(CLOSE)
        return {**message, "reasoning": reasoning.strip(), "content": content.lstrip()}

    def write(self, messages: Sequence[Message]) -> list[Message]:
        """The messages of an Example, as this template takes them."""
        written = [self._message(message) for message in messages]
        return _linked(written) if self.linked_calls else written

    def _message(self, message: Message) -> Message:
        written = {key: value for key, value in message.items() if value and key not in _OUR_KEYS}
        content, reasoning = message["content"], message.get("reasoning")
        if reasoning and self.reasoning == "field":
            written |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), reasoning)
        elif reasoning and self.reasoning == "inline":
            content = f"{OPEN}\n{reasoning}{self.after_reasoning}{content}"
        written["content"] = [{"type": "text", "text": content}] if self.content_parts else content
        if self.json_arguments and "tool_calls" in written:
            written["tool_calls"] = [_with_json_arguments(call) for call in written["tool_calls"]]
        return written


@dataclass(frozen=True)
class Ending:
    """A reply that the template ends with `written` is trained with `trained` in its place, up to `token`."""

    written: str
    trained: str
    token: str


def probe_dialect(template: Template) -> Dialect:
    def text(dialect: Dialect, *messages: Message, tools: Sequence[Message] = ()) -> str:
        return template.attempt(dialect.write([USER, *messages]), tools)

    dialect = Dialect()
    if ANSWER not in text(dialect, REPLY) and ANSWER in text(Dialect(content_parts=True), REPLY):
        dialect = Dialect(content_parts=True)

    for linked, as_json in ((False, False), (False, True), (True, False), (True, True)):
        trial = replace(dialect, linked_calls=linked, json_arguments=as_json)
        called = text(trial, CALL, OUTPUT, tools=TOOLS)
        if VALUE in called and repr({"key": VALUE}) not in called:
            dialect = trial
            break

    field, inline = replace(dialect, reasoning="field"), replace(dialect, reasoning="inline")
    thought = {"reasoning": THOUGHT}
    reasoned = text(field, REPLY | thought)
    if THOUGHT in reasoned + text(field, CALL | thought, tools=TOOLS):
        return replace(field, after_reasoning=reasoned.partition(THOUGHT)[2].partition(ANSWER)[0])
    if OPEN in template.sources[0] and THOUGHT in text(inline, REPLY | thought):
        return inline
    if opens_reasoning(template.attempt(dialect.write([USER]), prompt=True)):
        return replace(dialect, reasoning="prompt")
    return dialect


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(OPEN)


def probe_endings(template: Template, dialect: Dialect) -> tuple[Ending, Ending]:
    """How a plain reply ends, and how one that calls a tool does."""
    tokenizer = template.tokenizer
    tokens = any_of(each for each in tokenizer.added_tokens_encoder if each.strip())

    def after(word: str, *messages: Message, tools: Sequence[Message] = (), prompt: bool = False) -> str:
        return template.attempt(dialect.write([USER, *messages]), tools, prompt).partition(word)[2]

    def up_to(token: str, last: str) -> Ending:
        return Ending(last[last.rindex(token) :], token, token)

    def next_tag(last: str, followed: str) -> Ending:
        """The turn has no end of its own: the tag of the next role ends it, or else EOS."""
        if followed.startswith(last) and (tag := tokens.search(followed, len(last))):
            return Ending("", followed[len(last) : tag.end()], tag[0])
        return Ending(last[len(last.rstrip()) :], tokenizer.eos_token, tokenizer.eos_token)

    last, followed = after(ANSWER, REPLY), after(ANSWER, REPLY, NEXT, prompt=True).partition(AGAIN)[0]
    last_call = after(VALUE, CALL, tools=TOOLS)
    closing = tokens.findall(last)
    if not closing:
        followed_call = after(VALUE, CALL, OUTPUT, tools=TOOLS, prompt=True).partition(RESULT)[0]
        return next_tag(last, followed), next_tag(last_call, followed_call)

    if last == after(ASKED, prompt=True):  # the template opens another reply, whether asked to or not
        closing = closing[:1]
    # What comes only at the very end of a conversation, such as one more EOS, is no part of the turn.
    pairs = zip(closing, tokens.findall(followed), strict=False)
    closing = [own for own, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)] or closing
    plain = up_to(tokenizer.eos_token if tokenizer.eos_token in closing else closing[-1], last)
    if last_call.endswith(plain.written) or not (closing := tokens.findall(last_call)):
        return plain, plain
    return plain, up_to(closing[-1], last_call)


def turn_tags(template: Template) -> list[str]:
    """The tags that the template means as single tokens: all with bars, and any that stand between turns."""
    dialect = probe_dialect(template)
    plain = template.attempt(dialect.write([USER, REPLY, NEXT, REPLY]))
    rich = template.attempt(dialect.write([USER, CALL, OUTPUT, REPLY | {"reasoning": THOUGHT}]), TOOLS)
    rich += template.attempt(dialect.write([USER, CALL]), TOOLS)
    rich += template.attempt(dialect.write([{"role": "system", "content": AGAIN}, USER]), prompt=True)
    barred = re.findall(r"<[|｜][^<>\s]+>|<[^<>\s]+[|｜]>", plain + rich)
    between = re.findall(r"</?\w+>|\[/?[A-Z_]+\]", plain.partition(ASKED)[2])
    return [tag for tag in dict.fromkeys(barred + between) if tag not in (OPEN, CLOSE)]


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _linked(messages: list[Message]) -> list[Message]:
    """Gives each call an id of nine letters and digits, the strictest form asked for, and each result its call."""
    count = 0
    waiting: list[tuple[str, Message]] = []  # unanswered calls, with the id that each had in the file
    for message in messages:
        if "tool_calls" in message:
            calls, message["tool_calls"], waiting = message["tool_calls"], [], []
            for call in calls:
                count += 1
                given = str(call.get("id", ""))
                linked = {**call, "id": given if len(given) == 9 and given.isalnum() else f"call{count:05}"}
                message["tool_calls"].append(linked)
                waiting.append((given, linked))
        elif message["role"] == "tool" and waiting:
            named = (place for place, (given, _) in enumerate(waiting) if given == message.get("tool_call_id"))
            _, call = waiting.pop(next(named, 0))
            message["tool_call_id"] = call["id"]
            message.setdefault("name", call["function"]["name"])
    return messages
