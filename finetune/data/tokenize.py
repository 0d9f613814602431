"""Examples to tokens. This step alone decides what is trained.

Every example becomes turns: a prompt, which gets the ids that inference gives it, and a reply, which is trained.
Plain text is a reply to an empty prompt. A turn joins the sequence before it if its prompt begins with that
sequence, id for id, and is otherwise a part of its own.
"""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import repeat
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune.data.chat import Chat, without_ends
from finetune.data.choose import choose_format, pairs_go_in_template, require_template
from finetune.data.codec import Codec, opening_ids
from finetune.data.example import Example, Flag
from finetune.data.format import Format
from finetune.data.json_values import strings_in
from finetune.data.overflow import Outcome, Part, fit, windows
from finetune.data.template import Message, Refused, pinned
from finetune.errors import InputError
from finetune.settings import Settings
from finetune.terminal import plural

__all__ = ["Encoder", "Outcome", "Part", "choose_format", "prompt_ids", "save_tokenizer"]

BATCH_CHARACTERS = 2_000_000
MANY_TURNS = 16


@dataclass(slots=True)
class _Row:
    example: Example
    in_template: bool
    sequences: list[tuple[list[int], list[bool]]] = field(default_factory=list)
    flags: dict[str, str] = field(default_factory=dict)
    refused: Refused | None = None


_Turn = tuple[_Row, str, str]  # with its prompt and its reply


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: Settings, format: Format) -> None:
        self.tokenizer, self.settings, self.format = tokenizer, settings, format
        self.codec = Codec(tokenizer)
        self._bos = _bos_text(tokenizer)
        self._eos, self._eos_id = tokenizer.eos_token, tokenizer.eos_token_id
        self._train_all = settings.train_on == "all"
        pairs = format.kind == "chat" or (format.kind == "text" and pairs_go_in_template(tokenizer, settings))
        self._in_template = {"text": False, "pair": pairs, "chat": True}

    @cached_property
    def chat(self) -> Chat:
        require_template(self.tokenizer, self.settings)
        return Chat(self.tokenizer, self.format)

    def encode(self, examples: list[Example]) -> list[Outcome]:
        """One outcome for each example."""
        rows = [_Row(example, self._in_template[example.shape]) for example in examples]
        turns = (turn for row in rows for turn in (self._chat_turns(row) if row.in_template else [self._raw_turn(row)]))
        for batch in _batches(turns):
            self._encode_turns(batch)
        return [self._outcome(row) for row in rows]

    def _encode_turns(self, turns: list[_Turn]) -> None:
        coded = self.codec.encode([text for _, prompt, reply in turns for text in (prompt, prompt + reply)])
        for (row, _, reply), before, whole in zip(turns, coded[::2], coded[1::2], strict=True):
            after = self.codec.following(before.ids, whole, reply)
            row.flags.update(before.damage + after.damage)
            prompt, end = (before.ids, ()) if row.in_template else (self.codec.opening + before.ids, (self._eos_id,))
            self._add(row, [*prompt, *after.ids, *end], len(prompt))

    def _raw_turn(self, row: _Row) -> _Turn:
        example = row.example
        if example.shape == "text":
            prompt, reply = "", example.text.removeprefix(self._bos)
        else:
            prompt = _paragraphs(example.system, example.prompt).removeprefix(self._bos)
            prompt += (self.format.separator or "\n") * example.bare
            reply = _paragraphs(example.reasoning, example.completion)
            if prompt.endswith(" "):
                row.flags["prompt-ends-in-space"] = repr(prompt[-30:])
        reply = without_ends(reply, (self._eos,))
        self._flag_control_tokens(row, (prompt, reply))
        return row, prompt, reply

    def _chat_turns(self, row: _Row) -> Iterator[_Turn]:
        messages, tools = self.chat.messages_of(row.example), row.example.tools
        typed = [each[key] for each in messages for key in ("content", "reasoning", "tool_calls") if each.get(key)]
        self._flag_control_tokens(row, strings_in([*typed, *tools]))
        # A greeting that opens the row has no prompt, so inference never writes it. --system does not change that.
        first = len(messages) - len(row.example.messages or messages)
        replies = [
            place
            for place, message in enumerate(messages)
            if place > first and message["role"] == "assistant" and (self._train_all or message.get("weight") != 0)
        ]
        spans = list(zip([0, *(place + 1 for place in replies)], replies, strict=False))
        try:
            for since, place in self._worth_rendering(messages, tools, spans):
                yield row, *self.chat.turn(messages[: place + 1], tools, since)
            if self._train_all and messages[-1]["role"] != "assistant":
                yield row, self.chat.template.render(self.chat.dialect.write(messages), tools), ""
            elif not replies:
                raise Refused("nothing-to-train", "no trained reply follows another message")
        except Refused as refused:
            row.refused = refused
        else:
            self._flag_exceptions(row, messages[first:], unused=messages[replies[-1] + 1 :] if replies else [])

    def _flag_exceptions(self, row: _Row, messages: list[Message], unused: list[Message]) -> None:
        """Whatever is not trained as the row would lead one to expect."""
        if self._train_all:
            if muted := [each for each in messages if each.get("weight") == 0 and not each.get("in_prompt")]:
                row.flags["weight-ignored"] = _excerpt(muted[0])
            return
        if messages[0]["role"] == "assistant" and messages[0].get("weight") != 0:
            row.flags["untrained-greeting"] = _excerpt(messages[0])
        if unused:
            row.flags["unused-messages"] = f"{plural(len(unused), 'message')}, from {_excerpt(unused[0])}"

    def _worth_rendering(
        self, messages: list[Message], tools: Sequence[Message], spans: list[tuple[int, int]]
    ) -> list[tuple[int, int]]:
        """Leaves out the turns that lie beyond max_length, except the last, which gives the row's length."""

        def too_long(span: tuple[int, int]) -> bool:
            [prompt] = self.codec.encode([self.chat.prompt(messages[: span[1]], tools)])
            return len(prompt.ids) > self.format.max_length

        if len(spans) <= MANY_TURNS or not too_long(spans[-1]):
            return spans
        if self.settings.overflow != "truncate":
            return spans[-1:]
        bound = MANY_TURNS
        while bound < len(spans) - 1 and not too_long(spans[bound]):
            bound *= 2
        return spans[: bisect_left(spans, True, hi=min(bound, len(spans) - 1), key=too_long)] + spans[-1:]

    def _flag_control_tokens(self, row: _Row, texts: Iterable[str]) -> None:
        if found := next(filter(None, map(self.codec.control.search, texts)), None):
            row.flags["control-token"] = found[0]

    def _add(self, row: _Row, ids: list[int], prompt_length: int) -> None:
        earlier, trained = row.sequences[-1] if row.sequences else ([], [])
        if earlier and len(earlier) <= prompt_length and ids[: len(earlier)] == earlier:
            row.sequences.pop()
        else:  # what the part before has in common with this one is trained there, if at all
            shared = len(os.path.commonprefix([earlier, ids[:prompt_length]])) if earlier else 0
            trained = [False] * max(shared, 1)
        trained += repeat(self._train_all, prompt_length - len(trained))
        trained += repeat(True, len(ids) - len(trained))
        row.sequences.append((ids, trained))

    def _outcome(self, row: _Row) -> Outcome:
        source, limit, overflow = row.example.source, self.format.max_length, self.settings.overflow
        flags = [Flag(name, source, detail) for name, detail in row.flags.items()]
        if row.example.passed_over:
            flags.append(Flag("unused-column", source, row.example.passed_over))
        if row.refused:
            return Outcome([], [*flags, Flag(row.refused.flag, source, row.refused.detail)], row.refused.flag)
        ids, opening = row.sequences[0][0], self.codec.opening
        splits = row.example.shape == "text" and overflow in (None, "split") and "lost-text" not in row.flags
        if splits and len(ids) > limit:
            row.sequences.clear()  # a huge text is not held twice
            del ids[: len(opening)]
            return Outcome(windows(opening, ids, limit), flags)
        first = int(len(row.sequences) > 1)
        parts = [Part(number, number == first, *each) for number, each in enumerate(row.sequences, first)]
        return fit(source, parts, flags, limit, overflow == "truncate")


def prompt_ids(
    tokenizer: PreTrainedTokenizerBase,
    format: Format,
    prompt: str | list[dict[str, Any]],
    tools: Sequence[Message] = (),
) -> list[int]:
    """What inference feeds the model to get a reply in the trained format. Messages are as in an Example."""
    if format.kind != "chat":
        if not isinstance(prompt, str):
            raise InputError("this model was not trained on conversations", "give the prompt as text")
        text = prompt.removeprefix(_bos_text(tokenizer)) + format.separator
        return opening_ids(tokenizer) + tokenizer.encode(text, add_special_tokens=False, verbose=False)
    chat = Chat(tokenizer, format)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    try:
        return tokenizer.encode(chat.prompt(chat.tidy(messages), tools), add_special_tokens=False, verbose=False)
    except Refused as refused:
        raise InputError(f"the chat template refuses the prompt: {refused.detail}", "change the prompt") from refused


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, format: Format, folder: str | Path) -> None:
    """Saves the tokenizer with a template that needs no arguments to give the prompts that were trained."""
    original = tokenizer.chat_template
    try:
        if format.kind == "chat":
            chat = Chat(tokenizer, format)
            system = chat.dialect.write(chat.tidy([{"role": "user", "content": ""}]))[0] if format.system else None
            pin = partial(pinned, args=format.template_args, system=system, given=format.given_args)
            tokenizer.chat_template = (
                {name: pin(each) for name, each in original.items()} if isinstance(original, dict) else pin(original)
            )
        tokenizer.save_pretrained(folder)
    finally:
        tokenizer.chat_template = original


def _bos_text(tokenizer: PreTrainedTokenizerBase) -> str:
    """The BOS that the tokenizer adds by itself, and that would be doubled if it were typed too."""
    return "".join(tokenizer.convert_ids_to_tokens(opening_ids(tokenizer)))


def _excerpt(message: Message) -> str:
    return f"{message['role']}: {message['content'][:40]!r}"


def _paragraphs(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first else second


def _batches(turns: Iterable[_Turn]) -> Iterator[list[_Turn]]:
    batch, size = [], 0
    for turn in turns:
        batch.append(turn)
        size += len(turn[1]) + len(turn[2])
        if size > BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
