"""The choices of format that hold for a whole job, and the refusal of settings that could have no effect."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune.data.chat import Chat
from finetune.data.codec import opening_ids
from finetune.data.dialect import ASKED, CLOSE, OPEN, USER, probe_dialect
from finetune.data.example import Example
from finetune.data.format import Format
from finetune.data.template import DATE, Template
from finetune.data.tokenizer import added_for_template
from finetune.errors import InputError
from finetune.settings import Settings, flag

SAMPLE = 1000  # examples from which the kind of data is judged
THINKING_SWITCHES = ("enable_thinking", "thinking")


def choose_format(
    tokenizer: PreTrainedTokenizerBase,
    settings: Settings,
    max_length: int,
    model_stop_ids: list[int],
    examples: Iterable[Example],
) -> Format:
    """`examples` is read to its end only to make sure that no reply has reasoning, or that none needs --system."""
    if max_length < (least := max(len(opening_ids(tokenizer)), 1) + 1):
        raise InputError(f"--max-length {max_length} leaves no token to train", f"give at least {least}")
    rest = iter(examples)
    sample = list(islice(rest, SAMPLE))
    shapes = {example.shape for example in sample}
    if settings.overflow == "split" and shapes and "text" not in shapes:
        raise InputError(
            "--overflow split applies to plain text only: a reply cannot be parted from its prompt",
            "raise --max-length, or use --overflow drop or --overflow truncate",
        )
    # The model's own ids mean nothing if the tokenizer was swapped for one where they are ordinary text.
    added = tokenizer.added_tokens_decoder
    stops = list(dict.fromkeys([tokenizer.eos_token_id, *(each for each in model_stop_ids if each in added)]))
    if not shapes:
        return Format("text", max_length, stops)
    if "chat" in shapes or ("pair" in shapes and pairs_go_in_template(tokenizer, settings)):
        require_template(tokenizer, settings)
        format = Format("chat", max_length, stops, system=settings.system or None)
        format = _with_template(tokenizer, settings, format, chain(sample, rest))
        paired = ["Pairs go into the chat template; --chat false keeps them raw."] * ("pair" in shapes)
        return replace(format, notes=paired + format.notes)

    _refuse_chat_settings(settings, pairs="pair" in shapes)
    bare = any(example.bare for example in sample)
    notes = ["A newline parts each prompt from its completion; --prompt sets another form."] * bare
    if any(example.system or example.reasoning for example in sample):
        notes.append("A system prompt goes before the prompt, and reasoning before the completion, with a blank line.")
    return Format("pair" if "pair" in shapes else "text", max_length, stops, "\n" * bare, notes=notes)


def pairs_go_in_template(tokenizer: PreTrainedTokenizerBase, settings: Settings) -> bool:
    return bool(tokenizer.chat_template) if settings.chat is None else settings.chat


def require_template(tokenizer: PreTrainedTokenizerBase, settings: Settings) -> None:
    if settings.chat is False:
        raise InputError(
            "--chat false applies to pairs, but the data holds conversations, which need a chat template",
            "leave out --chat false",
        )
    if not tokenizer.chat_template:
        raise InputError(
            f"{'--chat true needs' if settings.chat else 'conversations need'} a chat template, "
            f"and {settings.tokenizer or settings.model} has none",
            "use the model's chat version (often named -Instruct), or give --chat-template a Jinja file, "
            "such as that version's chat_template.jinja",
        )


def _refuse_chat_settings(settings: Settings, pairs: bool) -> None:
    given = [flag(name) for name in ("chat", "system", "chat_template", "template_arg") if getattr(settings, name)]
    if not given:
        return
    if not pairs:
        cause, fix = "the data is plain text", "give pairs or conversations"
    elif settings.chat is False:
        cause, fix = "--chat false keeps the pairs raw", "leave out --chat false"
    else:
        cause, fix = "the model has no chat template", "give one with --chat-template"
    if pairs and settings.system:
        fix += ", or write the system prompt into --prompt"
    void = " and ".join(given)
    raise InputError(f"{void} would have no effect: {cause}", f"leave out {void}, or {fix}")


def _with_template(
    tokenizer: PreTrainedTokenizerBase, settings: Settings, format: Format, examples: Iterator[Example]
) -> Format:
    args = _checked_args(tokenizer, settings)
    switch, default, prompts = _thinking_switch(tokenizer, args)
    # Each of the two questions is settled by the first example that says yes.
    reasons, lacks_system = not switch, not format.system
    for example in examples:
        reasons = reasons or _has_reasoning(example)
        lacks_system = lacks_system or not _has_system(example)
        if reasons and lacks_system:
            break
    if not lacks_system:
        raise InputError(
            "--system would have no effect: every example has a system prompt of its own",
            "leave out --system, or take the system prompts out of the data",
        )
    notes = []
    # An earlier run's saved template keeps what its user asked for, unless that would drop reasoning.
    if switch and prompts[reasons] != default and (reasons or not Template(tokenizer, {}).was_given(switch)):
        args[switch] = reasons
        notes.append(
            f"{'Replies have' if reasons else 'No reply has'} reasoning, so the template gets "
            f"{switch}={json.dumps(reasons)}, which is saved with the model."
        )

    chat = Chat(tokenizer, replace(format, template_args=args))
    ends = list(dict.fromkeys(ending.token for ending in chat.endings))
    end_ids = tokenizer.convert_tokens_to_ids(ends)
    if new := [end for end, id_ in zip(ends, end_ids, strict=True) if id_ not in format.stop_token_ids]:
        notes.append(f"Replies end in {' or '.join(new)}, so the saved model will stop there.")
    if added := added_for_template(tokenizer):
        notes.append(f"The tokenizer lacks the template's {' '.join(added)}: they are added as special tokens.")
    return replace(
        format,
        stop_token_ids=list(dict.fromkeys(end_ids + format.stop_token_ids)),
        template_args=args,
        given_args=sorted(settings.template_arg),
        notes=notes + _injections(chat),
        added_token_ids=tokenizer.convert_tokens_to_ids(added),
    )


def _checked_args(tokenizer: PreTrainedTokenizerBase, settings: Settings) -> dict[str, Any]:
    known = Template(tokenizer, {}).arguments() if settings.template_arg else set()
    for name in settings.template_arg:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            raise InputError(
                f"--template-arg {name} would have no effect: the chat template takes no argument of that name",
                f"did you mean {close[0]}?" if close else "leave it out",
            )
    return json.loads(json.dumps(dict(settings.template_arg), default=str))


def _thinking_switch(tokenizer: PreTrainedTokenizerBase, args: dict[str, Any]) -> tuple[str | None, str, list[str]]:
    """The argument that turns reasoning on and off, unless the user set it; the prompt without it, off and on."""
    template = Template(tokenizer, args)
    question = probe_dialect(template).write([USER])
    if not args.keys() & set(THINKING_SWITCHES):
        for name in THINKING_SWITCHES:
            prompts = [Template(tokenizer, args | {name: on}).attempt(question, prompt=True) for on in (False, True)]
            if all(prompts) and prompts[0] != prompts[1]:
                return name, template.attempt(question, prompt=True), prompts
    return None, "", []


def _has_system(example: Example) -> bool:
    return example.messages[0]["role"] == "system" if example.messages else bool(example.system)


def _has_reasoning(example: Example) -> bool:
    replies = [each for each in example.messages if each["role"] == "assistant" and each.get("weight") != 0]
    for reply in replies or [{"content": example.completion, "reasoning": example.reasoning}]:
        typed, closed, _ = reply["content"].partition(CLOSE)
        if reply.get("reasoning") or (closed and typed.replace(OPEN, "").strip()):
            return True
    return False


def _injections(chat: Chat) -> list[str]:
    """Notes on the text that the template adds of its own accord."""
    notes = []
    before = chat.template.attempt(chat.dialect.write(chat.tidy([USER])), prompt=True).partition(ASKED)[0]
    words = re.sub(r"<[^<>\s]+>|\[\S+\]", " ", before.replace(chat.system or ASKED, "")).split()
    words = [word for word in words if word.lower().strip(":") not in ("system", "user")]
    if len(words) > 3:
        text = " ".join(words[:14]) + " ..." * (len(words) > 14)
        where = "before the first message" if chat.system else "where an example has no system prompt"
        notes.append(f'The template adds text of its own {where}: "{text}"')
    if any("strftime_now" in source for source in chat.template.sources):
        notes.append(f"The template asks for today's date, which is pinned to {DATE:%Y-%m-%d}, in the saved model too.")
    return notes
