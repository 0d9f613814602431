"""The model that a job trains, ready on its device."""

import math
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import torch
from transformers import set_seed

from finetune.data.encoded import EncodedSet
from finetune.errors import InputError
from finetune.model import adapters
from finetune.model.forward import Forward, Model
from finetune.model.load import freeze_towers, grow_vocabulary, load_base
from finetune.model.origin import Location, Origin
from finetune.training.job import TrainingJob

SAMPLED_EXAMPLES = 4
LONGEST_SAMPLE = 512


def saved_from(job: TrainingJob, folder: Location) -> Origin:
    """The origin of weights that this job wrote to the folder."""
    if job.method.adapter:
        return replace(job.origin, adapter=folder)
    config = type(job.origin.config).from_pretrained(folder.name)
    return replace(job.origin, base=folder, adapter=None, config=config)


def build_model(job: TrainingJob, device: torch.device, precision: str, checkpoint: Location | None = None) -> Model:
    """A checkpoint is loaded here because the Trainer's own loading skips weights that are renamed on saving."""
    set_seed(job.settings.seed)
    method, origin = job.method, saved_from(job, checkpoint) if checkpoint else job.origin
    model = load_base(origin, device, method.base_dtype(precision), method.four_bit)
    if origin.adapter:
        model = adapters.load_adapter(model, origin.adapter, trainable=True)
        if not method.adapter:
            model = adapters.merge(model).requires_grad_(True)
            freeze_towers(model)
    used = np.union1d(_ids_in(job.data.train), _ids_in(job.data.valid))
    rows = len(model.get_input_embeddings().weight)
    new = sorted({*used[used >= rows].tolist(), *job.data.format.added_token_ids})
    if new and new[-1] >= rows:
        if method.continues:
            raise InputError(
                f"{job.tokenizer.convert_ids_to_tokens(new[-1])} is new, and the saved adapter has no row for it",
                "merge that adapter with `finetune export`, and train a new one on the result",
            )
        grow_vocabulary(model, len(job.tokenizer))
    if method.adapter and not origin.adapter:
        special = np.intersect1d(used, list(job.tokenizer.added_tokens_decoder)).tolist()
        in_template = job.data.format.kind == "chat"
        untrained = new or (in_template and _any_untrained(Forward(model, precision), job.data.train, special))
        to_train = sorted({*special, *new}) if untrained else []
        model = adapters.add_adapter(model, method.adapter, origin.base, job.plan.steps, to_train)
    _settle_generation(model, job)
    return model


def _ids_in(data: EncodedSet) -> np.ndarray:
    chunks = (pc.unique(each.flatten()).to_numpy() for each in data.table["input_ids"].chunks)
    return np.unique(np.concatenate(list(chunks)))


def _any_untrained(forward: Forward, data: EncodedSet, tokens: list[int]) -> bool:
    """Whether the model does worse than chance on one of these tokens.

    An adapter alone can hardly teach a model to end its turn with a token whose rows were never trained.
    """
    losses: dict[int, list[float]] = {}
    for index in np.argsort(data.lengths, kind="stable")[:SAMPLED_EXAMPLES]:
        part = data.part(index)
        ids, trained = part.input_ids[-LONGEST_SAMPLE:], part.trained[-LONGEST_SAMPLE:]
        trained = trained & np.isin(ids, tokens) & (np.arange(len(ids)) > 0)
        if trained.any():
            each = forward.losses([replace(part, input_ids=ids, trained=trained)])
            for token, loss in zip(ids[trained].tolist(), each.tolist(), strict=True):
                losses.setdefault(token, []).append(loss)
    chance = math.log(len(forward.model.get_input_embeddings().weight))
    return any(np.median(each) > chance for each in losses.values())


def _settle_generation(model: Model, job: TrainingJob) -> None:
    """Generation stops where training taught the model to, and the config is one that can be saved."""
    config = model.generation_config
    stops = list(dict.fromkeys([*job.data.format.stop_token_ids, *job.origin.stop_ids()]))
    config.eos_token_id = stops if len(stops) > 1 else stops[0]
    if config.pad_token_id is None or config.pad_token_id < 0:
        config.pad_token_id = stops[0]
    # With this mark, Transformers may rebuild the generation config from the model's, without these tokens.
    config._from_model_config = False
    if not config.do_sample:
        # Transformers loads sampling settings with sampling off, but refuses to save them.
        for name in ("temperature", "top_p", "top_k", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"):
            setattr(config, name, None)
