"""The model that a job trains, ready on its device."""

from dataclasses import replace

import torch
from transformers import set_seed

from finetune.model import adapters, latent
from finetune.model.forward import Forward, Model
from finetune.model.load import freeze_towers, load_base
from finetune.model.origin import Location, Origin
from finetune.results.scoring import require_known_tokens
from finetune.training.job import TrainingJob
from finetune.training.vocabulary import ready_rows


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
    if method.adapter and not method.writes_text:
        require_known_tokens(model, [job.data.train, job.data.valid])
        return latent.add_head(model, method.adapter, origin.base, origin.adapter)
    if origin.adapter:
        model = adapters.load_adapter(model, origin.adapter, trainable=True)
        if not method.adapter:
            model = adapters.merge(model).requires_grad_(True)
            freeze_towers(model)
    rows = [] if checkpoint else ready_rows(job, Forward(model, precision))
    if method.adapter and not origin.adapter:
        model = adapters.add_adapter(model, method.adapter, origin.base, job.plan.steps, rows)
    _settle_generation(model, job)
    return model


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
