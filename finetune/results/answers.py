"""A model's answers to prompts, as ids. The model may be in the middle of training, and is left as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase

from finetune.model import attention, shards
from finetune.model.forward import Forward, Model, base_of, loaded_attention

# A token's text can depend on those before it, as when a tokenizer drops the space that opens a text.
TOKENS_LOOKED_BACK = 4
# Generating keeps only keys and values, so a batch may hold more tokens than in training.
BATCH_FACTOR = 4


@dataclass(frozen=True)
class Limits:
    stop_ids: list[int]
    max_new_tokens: int
    context: int | None

    def room_after(self, prompt: Sequence[int]) -> int:
        return min(self.max_new_tokens, self.context - len(prompt)) if self.context else self.max_new_tokens


@dataclass(frozen=True)
class Answer:
    ids: list[int]  # the new tokens, without the one that stopped them
    stopped: bool  # by itself, and not at a limit


def text_after(tokenizer: PreTrainedTokenizerBase, before: Sequence[int], ids: Sequence[int]) -> str:
    """The text that `ids` add to `before`."""
    tail = list(before[-TOKENS_LOOKED_BACK:])
    start, whole, alone = (
        str(tokenizer.decode(each, clean_up_tokenization_spaces=False)) for each in (tail, [*tail, *ids], list(ids))
    )
    return whole[len(start) :] if whole.startswith(start) else alone


def answer_all(
    forward: Forward,
    prompts: Sequence[list[int]],
    limits: Limits,
    max_batch_tokens: int,
    progress: Callable[[int], None] = lambda done: None,
) -> list[Answer]:
    """Greedy answers, in the prompts' order. `max_batch_tokens` is the budget of a micro-batch in training."""
    answers: dict[int, Answer] = {}
    for batch in batches(forward.model, prompts, limits, max_batch_tokens):
        answers |= zip(batch, _generate(forward, [prompts[each] for each in batch], limits), strict=True)
        progress(len(answers))
    return [answers[each] for each in range(len(prompts))]


def answer_one(
    forward: Forward, prompt: list[int], limits: Limits, temperature: float, so_far: Callable[[list[int]], None]
) -> Answer:
    """`so_far` gets the answer each time that it grows. Sampling draws on torch's global generator."""
    sampling = {"do_sample": True, "temperature": float(temperature), "top_k": 0} if temperature else {}
    return _generate(forward, [prompt], limits, _Streamer(limits.stop_ids, so_far), **sampling)[0]


class _Streamer:
    def __init__(self, stop_ids: list[int], so_far: Callable[[list[int]], None]) -> None:
        self.stop_ids, self.so_far = stop_ids, so_far
        self.ids: list[int] = []

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1 and int(tokens) not in self.stop_ids:  # the prompt comes first, with two dimensions
            self.ids.append(int(tokens))
            self.so_far(self.ids)

    def end(self) -> None:
        pass


def _takes_left_padding(model: Model) -> bool:
    """Padding would part virtual tokens from the prompt, and would pass through a recurrent state."""
    config = getattr(model, "active_peft_config", None)
    return not (config and config.is_prompt_learning) and not getattr(base_of(model), "_is_stateful", False)


def batches(model: Model, prompts: Sequence[list[int]], limits: Limits, max_batch_tokens: int) -> Iterator[list[int]]:
    padded, max_tokens = _takes_left_padding(model), BATCH_FACTOR * max_batch_tokens
    batch: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda each: -len(prompts[each])):
        if batch:
            longest, prompt = prompts[batch[0]], prompts[index]
            room = limits.room_after(longest)
            alike = room == limits.room_after(prompt) and (padded or len(prompt) == len(longest))
            if not alike or (len(batch) + 1) * (len(longest) + room) > max_tokens:
                yield batch
                batch = []
        batch.append(index)
    if batch:
        yield batch


def _generate(
    forward: Forward, prompts: list[list[int]], limits: Limits, streamer: _Streamer | None = None, **sampling: Any
) -> list[Answer]:
    """The longest prompt comes first."""
    model, stops, width = forward.model, limits.stop_ids, len(prompts[0])
    if (room := limits.room_after(prompts[0])) < 1:
        return [Answer([], stopped=False) for _ in prompts]
    input_ids = torch.tensor([stops[:1] * (width - len(each)) + each for each in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=model.device)
    config = GenerationConfig(
        max_new_tokens=room, eos_token_id=stops, pad_token_id=stops[0], use_cache=True, **sampling
    )
    with _as_loaded(model, config), torch.no_grad(), forward.autocast():
        inputs = {"input_ids": input_ids, "attention_mask": mask, "generation_config": config, "streamer": streamer}
        rows = shards.gathered(model, lambda: model.generate(**inputs))
    answers = []
    for row in rows[:, width:].tolist():
        end = next((place for place, token in enumerate(row) if token in stops), None)
        answers.append(Answer(row[:end], stopped=end is not None))
    return answers


@contextmanager
def _as_loaded(model: Model, config: GenerationConfig) -> Iterator[None]:
    """Without training's forward, attention and dropout, or the penalties and sampling that the model came with."""
    base = base_of(model)
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        if "forward" in vars(model):
            stack.callback(setattr, model, "forward", model.forward)
            del model.forward
        stack.callback(setattr, base, "generation_config", base.generation_config)
        base.generation_config = config
        stack.enter_context(attention.using_attention(model, loaded_attention(model)))
        yield
