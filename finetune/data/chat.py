"""A conversation as turns: for each trained reply, the prompt that inference gives, and the text that follows it.

Every turn is rendered from its own messages, since a template may write earlier turns differently once a later
one exists. That costs two renders a turn, and needs no knowledge of any one template.
"""

import json
import os
import re
from collections.abc import Sequence
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from finetune.data.dialect import CALL, CLOSE, OPEN, TOOLS, opens_reasoning, probe_dialect, probe_endings
from finetune.data.example import Example
from finetune.data.format import Format
from finetune.data.json_values import strings_in
from finetune.data.template import Message, Refused, Template

MARK = "ZqMarkZq"
NO_PLACE = "reasoning, since thinking is turned off"
CUT_TAG = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*)$")
WORD = re.compile(r"\w+")
NAMES = {"system": "system message", "user": "user message", "tool": "tool result", "assistant": "reply"}

Outline = tuple[tuple[str, bool, bool, int], ...]  # of each message: role, content, reasoning, number of calls


class Chat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, format: Format) -> None:
        self.template = Template(tokenizer, format.template_args)
        self.dialect = probe_dialect(self.template)
        self.endings = probe_endings(self.template, self.dialect)
        self.system = format.system
        self._ends = (tokenizer.eos_token, self.endings[0].token)
        self._dropped_from = lru_cache(maxsize=1024)(self._try_outline)

    def messages_of(self, example: Example) -> list[Message]:
        messages = example.messages or (
            *([{"role": "system", "content": example.system}] if example.system else []),
            {"role": "user", "content": example.prompt},
            {"role": "assistant", "content": example.completion, "reasoning": example.reasoning},
        )
        return self.tidy(messages)

    def tidy(self, messages: Sequence[Message]) -> list[Message]:
        """With the default system prompt, and without end tokens that the template would write again."""
        tidied = [
            self.dialect.tidy({**each, "content": without_ends(each["content"], self._ends)})
            if each["role"] == "assistant"
            else each
            for each in messages
        ]
        if self.system and tidied[0]["role"] != "system":
            tidied.insert(0, {"role": "system", "content": self.system})
        return tidied

    def prompt(self, messages: Sequence[Message], tools: Sequence[Message] = ()) -> str:
        return self.template.render(self.dialect.write(messages), tools, prompt=True)

    def turn(self, messages: Sequence[Message], tools: Sequence[Message], since: int) -> tuple[str, str]:
        """The prompt and the reply of the last message. Those from `since` on are new, and must show in them."""
        texts = self._turn(messages, tools, since)
        # A short text may be in the prompt by chance, so the same outline is tried with words that cannot be.
        outline = tuple(
            (each["role"], bool(each["content"]), bool(each.get("reasoning")), len(each.get("tool_calls") or ()))
            for each in messages
        )
        if dropped := self._dropped_from(outline, bool(tools), since):
            raise Refused("dropped-by-template", dropped)
        return texts

    def _turn(self, messages: Sequence[Message], tools: Sequence[Message], since: int) -> tuple[str, str]:
        written = self.dialect.write(messages)
        prompt = self.template.render(written[:-1], tools, prompt=True)
        if not since and not all(_shows(prompt, tool["function"]["name"]) for tool in tools):
            raise Refused("dropped-by-template", "tools")
        for message in messages[since:-1]:
            _require(prompt, message)

        whole = self.template.render(written, tools)
        reply = whole[len(prompt) :] if whole.startswith(prompt) else self._realigned(messages, tools)
        last = messages[-1]
        reasoning = last.get("reasoning") or ""
        if opens_reasoning(prompt) and (self.dialect.reasoning == "prompt" or CLOSE not in reply):
            # The template writes no reasoning here, but inference starts inside it, and has to get out.
            reply = reasoning + self.dialect.after_reasoning + reply.removeprefix(CLOSE)
        elif prompt.rstrip().endswith(CLOSE) and reply.lstrip().startswith(OPEN):
            raise Refused("dropped-by-template", NO_PLACE)
        _require(reply, last)
        if not _shows(reply, reasoning):
            raise Refused("dropped-by-template", "reasoning")

        for ending in reversed(self.endings) if last.get("tool_calls") else self.endings:
            if reply.endswith(ending.written):
                return prompt, reply.removesuffix(ending.written) + ending.trained
        raise Refused("template-error", f"the reply does not end in {self.endings[0].token}, as others do")

    def _realigned(self, messages: Sequence[Message], tools: Sequence[Message]) -> str:
        """The reply, where the template writes the text before it in one way for inference and in another here."""
        *earlier, latest, reply = messages
        written = self.dialect.write([*earlier, {**latest, "content": MARK}, reply])
        _, found, opening = self.template.render(written[:-1], tools, prompt=True).rpartition(MARK)
        _, found_again, rest = self.template.render(written, tools).rpartition(MARK)
        if not (found and found_again):
            raise Refused("template-error", "the reply cannot be told apart from the messages before it")
        if rest.startswith(opening):
            return rest[len(opening) :]
        shared = len(CUT_TAG.sub("", os.path.commonprefix([opening, rest])))
        supplied, rest, reasoning = opening[shared:], rest[shared:], (reply.get("reasoning") or "").strip()
        if reasoning and supplied.strip() and supplied + reasoning in rest:
            return rest[rest.index(supplied + reasoning) + len(supplied) :]
        if reasoning and _shows(rest, reasoning) and not opens_reasoning(opening):
            raise Refused("dropped-by-template", NO_PLACE)
        return rest

    def _try_outline(self, outline: Outline, has_tools: bool, since: int) -> str | None:
        messages = [
            {
                "role": role,
                "content": f"Zq{place}Zq" * content,
                "reasoning": f"Zr{place}Zr" * reasoning,
                "tool_calls": [_call_with(f"Zs{place}s{number}Zs") for number in range(calls)],
            }
            for place, (role, content, reasoning, calls) in enumerate(outline)
        ]
        try:
            self._turn(messages, TOOLS if has_tools else (), since)
        except Refused as refused:
            return refused.detail if refused.flag == "dropped-by-template" else None
        return None


def without_ends(text: str, ends: tuple[str, ...]) -> str:
    """`text` less the end tokens that were typed at its end."""
    kept = probe = len(text)
    while True:
        while probe and text[probe - 1].isspace():
            probe -= 1
        if not text.endswith(ends, 0, probe):
            return text[:kept]
        kept = probe = probe - max(len(end) for end in ends if text.endswith(end, 0, probe))


def _call_with(value: str) -> Message:
    [call] = CALL["tool_calls"]
    return {**call, "function": {**call["function"], "arguments": {"key": value}}}


def _require(text: str, message: Message) -> None:
    for call in message.get("tool_calls") or ():
        if not all(_shows(text, each) for each in strings_in(call["function"])):
            raise Refused("dropped-by-template", "tool call")
    if not _shows(text, message["content"]):
        raise Refused(
            "dropped-by-template", "text beside a tool call" if message.get("tool_calls") else NAMES[message["role"]]
        )


def _shows(rendered: str, text: str) -> bool:
    """Templates trim text, quote it and move switches out of it. None of that loses a word."""
    if text.strip() in rendered:
        return True
    words = set(WORD.findall(rendered))
    forms = (text, json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
    return any(form in rendered or ((wanted := WORD.findall(form)) and words.issuperset(wanted)) for form in forms)
