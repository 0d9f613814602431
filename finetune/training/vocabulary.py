"""Tokens that the model has no row for, or has never been trained on, such as a new template's turn tokens."""

import math
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import torch

from finetune.data.encoded import EncodedSet
from finetune.errors import InputError
from finetune.model.adapters import sees_to_rows
from finetune.model.forward import Forward, Model
from finetune.model.load import grow_vocabulary
from finetune.training.job import TrainingJob

SAMPLED_EXAMPLES = 4
LONGEST_SAMPLE = 512
# A token counts as untrained if the model does worse than chance on it, and this many nats better on EOS in its place.
MARGIN = 4.0


def ready_rows(job: TrainingJob, forward: Forward) -> list[int]:
    """Give every token of the data a row. Returns the rows that an adapter must train as well."""
    model, data = forward.model, job.data
    used = np.union1d(_ids_in(data.train), _ids_in(data.valid))
    rows = len(model.get_input_embeddings().weight)
    new = sorted({*used[used >= rows].tolist(), *data.format.added_token_ids})
    if new and job.method.continues:
        raise InputError(
            f"{job.tokenizer.convert_ids_to_tokens(new[-1])} is new, and the saved adapter has no row for it",
            "merge that adapter with `finetune export`, and train a new one on the result",
        )
    if new and new[-1] >= rows:
        grow_vocabulary(model, len(job.tokenizer))
    method = job.method
    if method.adapter and (method.continues or sees_to_rows(model, method.adapter)):
        return []  # rows that were changed here might not be saved
    untrained = []
    for eos in [each for each in job.origin.stop_ids() if each < rows][:1]:
        ends = [each for each in data.format.stop_token_ids if each in used and each != eos]
        untrained = [each for each in ends if each in new or _is_untrained(forward, data.train, each, eos)]
        _start_as(model, untrained, eos)
    special = np.intersect1d(used, list(job.tokenizer.added_tokens_decoder)).tolist()
    return sorted({*special, *new, *untrained}) if new or untrained else []


def _ids_in(data: EncodedSet) -> np.ndarray:
    chunks = (pc.unique(each.flatten()).to_numpy() for each in data.table["input_ids"].chunks)
    return np.unique(np.concatenate(list(chunks)))


def _is_untrained(forward: Forward, data: EncodedSet, token: int, eos: int) -> bool:
    own, in_its_place = [], []
    for index in np.argsort(data.lengths, kind="stable")[:SAMPLED_EXAMPLES]:
        part = data.part(index)
        before = part.input_ids[-LONGEST_SAMPLE:-1]
        if part.input_ids[-1] == token:
            only_last = np.arange(len(before) + 1) == len(before)
            endings = [replace(part, input_ids=np.append(before, each), trained=only_last) for each in (token, eos)]
            losses = forward.losses(endings).tolist()
            own.append(losses[0])
            in_its_place.append(losses[1])
    chance = math.log(len(forward.model.get_input_embeddings().weight))
    return bool(own and np.median(own) > max(chance, np.median(in_its_place) + MARGIN))


@torch.no_grad()
def _start_as(model: Model, tokens: list[int], eos: int) -> None:
    """The model knows where a text ends. From any other start, a short run would never learn to say so.

    A bias is left as it is, since an adapter could not save it.
    """
    weight = model.get_output_embeddings().weight
    weight[tokens] = weight[eos].clone()
