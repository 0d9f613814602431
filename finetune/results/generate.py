"""`finetune generate`: typed text goes in as training's prompts did, and the answer streams out."""

import gc
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from finetune import terminal
from finetune.data.columns import parse_template
from finetune.data.escapes import not_a_newline, unescape
from finetune.data.example import Example
from finetune.data.rows import plain_name
from finetune.data.tokenize import prompt_ids
from finetune.errors import InputError
from finetune.model import hardware
from finetune.model.forward import Forward
from finetune.model.load import grow_vocabulary
from finetune.model.origin import Origin, find_model
from finetune.model.saved import open_model
from finetune.options import GenerateOptions
from finetune.results.answers import Limits, answer_one, text_after
from finetune.results.target import Target, explaining_memory, find_target
from finetune.settings import Settings

# A second model is loaded beside the first only if this many of them would fit in the free memory.
ROOM_FOR_BOTH = 4


def generate(options: GenerateOptions) -> str:
    target = find_target(options)
    target.require_text("generate")
    talk = _Talk(target, options)
    with explaining_memory("use --device cpu, or a shorter prompt"), torch.random.fork_rng():
        torch.manual_seed(options.seed)
        if options.prompt is not None:
            return talk.reply(options.prompt)
        answer = ""
        for line in _typed_lines():
            try:
                answer = talk.reply(line)
            except InputError as error:
                if not (sys.stdin.isatty() and talk.loaded):
                    raise
                terminal.complain("error", str(error))
        return answer


def _typed_lines() -> Iterator[str]:
    if at_keyboard := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing)
        terminal.say(r"Type a prompt; \n is a newline. Ctrl-D or Ctrl-C ends.")
    with suppress(EOFError):
        while True:
            if (line := input("> " if at_keyboard else "").removeprefix("\ufeff").removesuffix("\r")).strip():
                yield line


def as_trained(typed: str, settings: Settings) -> str:
    """The text of the prompt, as a row of the run's data would have given it."""
    if any("\ud800" <= each <= "\udfff" for each in typed):
        raise InputError("the prompt is not valid UTF-8", "set the terminal, or the piped file, to UTF-8")
    literal = settings.escapes == "none" or (settings.escapes is None and not_a_newline(typed))
    text = typed if literal else unescape(typed)
    template = parse_template(settings.prompt or "")
    columns = list(dict.fromkeys(template.columns))
    if not columns:
        return text
    cells = _cells(typed, columns) if len(columns) > 1 else {columns[0]: text}
    return "".join(cells[piece] if place % 2 else piece for place, piece in enumerate(template.pieces))


def _cells(typed: str, columns: list[str]) -> dict[str, str]:
    try:
        row = {plain_name(name): value for name, value in json.loads(typed, parse_int=str, parse_float=str).items()}
    except (ValueError, AttributeError, RecursionError):
        row = {}
    if not all(isinstance(row.get(name), str) for name in columns):
        raise InputError(
            f"the run's --prompt is made of the columns {', '.join(columns)}, and needs text for each",
            f"give the prompt as a JSON object: {json.dumps(dict.fromkeys(columns, '...'), ensure_ascii=False)}",
        )
    return row


class _Talk:
    """The models that answer, and the conversation so far."""

    def __init__(self, target: Target, options: GenerateOptions) -> None:
        self.target, self.options = target, options
        in_template = target.tokenizer.chat_template or options.chat
        self.format = target.format([Example("prompt", "pair" if in_template else "text")])
        self.limits = Limits(self.format.stop_token_ids, options.max_new_tokens, target.context)
        self.origins = {"tuned": target.origin} | ({"base": _untuned(target)} if options.base else {})
        self.loaded: dict[str, Forward] = {}
        self.history: list[dict[str, Any]] = []

    def reply(self, typed: str) -> str:
        text, is_chat = as_trained(typed, self.target.settings), self.format.kind == "chat"
        messages = [*self.history, {"role": "user", "content": text}]
        prompt = prompt_ids(self.target.tokenizer, self.format, messages if is_chat else text)
        if not prompt:
            raise InputError("the prompt is empty, and this model has no token to start from", "give it some text")
        if self.limits.room_after(prompt) < 1:
            raise InputError(
                f"the {'conversation' if self.history else 'prompt'} has {len(prompt):,} tokens, which leaves no "
                f"room for an answer in the {self.limits.context:,} that this model can take",
                "start a new conversation" if self.history else "shorten it",
            )
        # The model that is in memory answers first, which saves loading one.
        answers = {
            name: self._stream(name, prompt) for name in sorted(self.origins, key=lambda n: n not in self.loaded)
        }
        if is_chat:
            self.history = [*messages, {"role": "assistant", "content": answers["tuned"]}]
        return answers["tuned"]

    def _forward(self, name: str) -> Forward:
        device, precision = self.target.device, self.target.precision
        if name not in self.loaded:
            held = sum(each.model.get_memory_footprint() for each in self.loaded.values())
            free = hardware.memory_capacity(device) - hardware.memory_in_use(device)
            if self.options.prompt is not None or free < ROOM_FOR_BOTH * held:
                self.loaded.clear()
                gc.collect()
                hardware.release_memory(device)
            model = open_model(self.origins[name], device, precision, compact=True)
            if not self.origins[name].trained_with():  # the template's tokens may be new to it
                grow_vocabulary(model, len(self.target.tokenizer))
            self.loaded[name] = Forward(model, precision)
        return self.loaded[name]

    def _stream(self, name: str, prompt: list[int]) -> str:
        forward, shown = self._forward(name), ""

        def show(ids: list[int], final: bool = False) -> None:
            nonlocal shown
            text = text_after(self.target.tokenizer, prompt, ids)
            if final or not text.endswith("\ufffd"):  # else the rest of a character's bytes may follow
                # Past Rich, which would turn tabs into spaces.
                print(terminal.printable(text[len(shown) :]), end="\n" * final, file=terminal.console.file, flush=True)
                shown = text

        if self.options.base:
            terminal.say(f"{name}:", style="bold")
        answer = answer_one(forward, prompt, self.limits, self.options.temperature, show)
        show(answer.ids, final=True)
        if not answer.stopped:
            full = len(answer.ids) < self.limits.max_new_tokens
            limit = "the end of the model's context" if full else f"--max-new-tokens {self.limits.max_new_tokens}"
            terminal.complain("note", f"the answer was cut at {limit}, before the model ended it")
        return shown


def _untuned(target: Target) -> Origin:
    if not (base := target.untuned()):
        raise InputError(
            f"--base has nothing to show: {target.settings.model} does not record a model that it was trained from",
            "leave out --base, or give the run's folder",
        )
    return find_model(
        Settings(model=base.name, revision=base.revision, trust_remote_code=target.settings.trust_remote_code)
    )
