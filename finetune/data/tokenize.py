"""Examples to tokens. This step alone decides what is trained."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune.data.codec import Codec, opening_ids
from finetune.data.example import Example, Flag
from finetune.data.format import Format
from finetune.data.overflow import Outcome, Part, fit, windows
from finetune.settings import Settings


def choose_format(
    tokenizer: PreTrainedTokenizerBase,
    settings: Settings,
    max_length: int,
    model_stop_ids: list[int],
    examples: Iterable[Example],
) -> Format:
    first = next(iter(examples), Example("", "text"))
    return Format(first.shape, max_length, [tokenizer.eos_token_id], "\n" if first.bare else "")


class Encoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: Settings, format: Format) -> None:
        self.codec, self.settings, self.format = Codec(tokenizer), settings, format
        self.eos, self.eos_id = tokenizer.eos_token, tokenizer.eos_token_id

    def encode(self, examples: list[Example]) -> list[Outcome]:
        if any(example.shape == "chat" for example in examples):
            raise NotImplementedError("conversations")
        prompts = [each.prompt + self.format.separator * each.bare for each in examples]
        replies = [(each.text or each.completion).removesuffix(self.eos) for each in examples]
        befores = self.codec.encode(prompts)
        wholes = self.codec.encode([prompt + reply for prompt, reply in zip(prompts, replies, strict=True)])
        opening, limit, outcomes = self.codec.opening, self.format.max_length, []
        for example, reply, before, whole in zip(examples, replies, befores, wholes, strict=True):
            after = self.codec.following(before.ids, whole, reply)
            flags = [Flag(name, example.source, detail) for name, detail in after.damage]
            ids = opening + before.ids + after.ids + [self.eos_id]
            if len(ids) > limit and example.shape == "text" and self.settings.overflow in (None, "split"):
                outcomes.append(Outcome(windows(opening, ids[len(opening) :], limit), flags))
                continue
            lead = len(opening + before.ids) or 1
            part = Part(0, True, ids, [False] * lead + [True] * (len(ids) - lead))
            outcomes.append(fit(example.source, [part], flags, limit, self.settings.overflow == "truncate"))
        return outcomes


def save_tokenizer(tokenizer: PreTrainedTokenizerBase, format: Format, folder: str | Path) -> None:
    tokenizer.save_pretrained(folder)


def prompt_ids(tokenizer: PreTrainedTokenizerBase, format: Format, prompt: str | list[dict[str, Any]]) -> list[int]:
    assert isinstance(prompt, str)
    return opening_ids(tokenizer) + tokenizer.encode(prompt + format.separator, add_special_tokens=False)
