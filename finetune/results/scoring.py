"""The examples to score a saved model on, and its loss on them, by the path that training takes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from transformers import PreTrainedTokenizerBase

from finetune import terminal
from finetune.checks import CHECKS, check_rows, enforce
from finetune.data.collate import shared_share
from finetune.data.encoded import EncodedSet
from finetune.data.format import Format
from finetune.data.load import Reading, refuse_void_settings
from finetune.data.plan import make_plan
from finetune.data.prepare import prepare_input
from finetune.data.prepared import Prepared, PreparedInput
from finetune.data.sources import find_source
from finetune.data.store import open_set
from finetune.errors import InputError
from finetune.job import Job
from finetune.model.forward import Forward, Model
from finetune.model.probes import probe, probe_sequences
from finetune.results.record import VALIDATION
from finetune.results.target import Target
from finetune.settings import Data, Settings, flag
from finetune.training.job import BATCH_TOKENS, LEAST_SHARED

SAMPLED_EXAMPLES = 256  # to see whether they share prefixes
# Flags that act while rows are encoded.
READING = (
    *("subset", "field", "sample_by", "escapes", "encoding", "skip_bad_rows", "max_length", "overflow"),
    *("prompt", "completion", "reasoning", "train_on", "system"),
)


@dataclass(frozen=True)
class Examples:
    name: str
    data: EncodedSet
    format: Format
    left_out: int = 0  # rows


def own_examples(target: Target) -> Examples | None:
    """The validation examples that the target's run kept."""
    if not target.run or not (path := target.run.folder / VALIDATION).is_file():
        return None
    if void := [flag(name) for name in READING if target.given.get(name, False) is not False]:
        raise InputError(
            f"{void[0]} has no effect on the run's own validation examples, which are encoded already",
            "leave it out, or name the data with --valid",
        )
    return Examples("the run's validation data", open_set(path), target.format(()))


def read_examples(target: Target, valid: Data) -> Examples:
    """Rows that would stop a run stop this too."""
    settings = target.settings
    source = find_source(valid, settings, "valid")
    refuse_void_settings(Settings(**target.given), source, None)
    format = target.format(Reading(source, settings).examples())
    prepared = prepare_input(valid, settings, target.tokenizer, format)
    enforce_row_checks(prepared, settings, target.tokenizer, format, target.context)
    left_out = sum(count for reason, count in prepared.input.rows.left_out.items() if reason in CHECKS)
    return Examples(prepared.input.name, prepared.examples, format, left_out)


def enforce_row_checks(
    prepared: PreparedInput, settings: Settings, tokenizer: PreTrainedTokenizerBase, format: Format, context: int | None
) -> None:
    examples = prepared.examples
    data = Prepared(examples, examples, prepared.input, prepared.input, format, prepared.flags, Path())
    job = Job(settings, tokenizer, data, make_plan(settings, len(examples)), [], {}, context)
    enforce(findings := check_rows(job), settings)
    for each in findings:
        terminal.complain(each.level, each.describe())


def require_known_tokens(model: Model, sets: list[EncodedSet]) -> None:
    chunks = (chunk for data in sets for chunk in data.table["input_ids"].chunks)
    if max(each.flatten().to_numpy().max(initial=0) for each in chunks) >= len(model.get_input_embeddings().weight):
        raise InputError(
            "the examples hold tokens that this model has no embedding for",
            "use the model's own tokenizer and chat template, or train it with these first",
        )


def proven_forward(model: Model, precision: str, examples: Examples, max_tokens: int) -> Forward:
    """The probes compare gradients. Those of norms and biases pass through every layer, and take no memory."""
    data = examples.data
    require_known_tokens(model, [data])
    before = {each: each.requires_grad for each in model.parameters()}
    small = [each for each in before if each.ndim == 1 and each.is_floating_point()]
    model.requires_grad_(False)
    for each in small or [model.get_input_embeddings().weight]:
        each.requires_grad_(True)
    sequences = probe_sequences([*map(data.part, range(min(3, len(data))))], examples.format.max_length)
    shared = shared_share(data, [np.arange(min(len(data), SAMPLED_EXAMPLES))], max_tokens)
    forward = probe(model, precision, sequences, share=shared >= LEAST_SHARED).forward
    for each, trained in before.items():
        each.requires_grad_(trained)
    return forward


def batch_tokens(target: Target) -> int:
    """What fitted in training fits here, on the same kind of device."""
    record = target.run.record if target.run else None
    if target.settings.max_batch_tokens or not record or record["hardware"]["device"] != target.device.type:
        return target.settings.max_batch_tokens or BATCH_TOKENS[target.device.type]
    return record["choices"]["max_batch_tokens"]


def loss_sums(forward: Forward, data: EncodedSet, max_tokens: int) -> np.ndarray:
    """For each example, the sum of its trained tokens' losses."""
    sums = np.zeros(len(data.lengths))
    groups = forward.layout(max_tokens).cut(data, np.arange(len(sums)))
    with terminal.progress("scoring", len(groups)) as update:
        for done, group in enumerate(groups, 1):
            losses = forward.losses([data.part(each) for each in group]).cpu().double()
            sums[group] = [float(each.sum()) for each in losses.split(data.trained_lengths[group].tolist())]
            update(done)
    return np.add.reduceat(sums, data.offsets[:-1])
