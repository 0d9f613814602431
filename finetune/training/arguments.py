"""The Trainer's arguments: those that the plan and the loss own, and the user's --set."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments, get_scheduler
from transformers.training_args import OptimizerNames

from finetune.data.plan import Plan
from finetune.errors import InputError, first_line, suggestion
from finetune.settings import Settings

# By the start of a field's name: what to do instead.
OWNED = {
    ("output_dir",): "use --output-dir",
    ("per_device_train_batch_size",): "use --batch-size",
    ("gradient_accumulation", "per_device_eval", "auto_find_batch"): "use --batch-size and --max-batch-tokens",
    ("num_train_epochs",): "use --epochs",
    ("max_steps",): "use --max-steps",
    ("learning_rate",): "use --learning-rate",
    ("warmup_",): "use --warmup",
    ("weight_decay",): "use --weight-decay",
    ("seed", "data_seed"): "use --seed",
    ("bf16", "fp16"): "use --precision",
    ("use_cpu",): "use --device",
    ("eval", "do_"): "use --eval-steps",
    ("save_st",): "use --eval-steps or --save-minutes",
    ("ddp_find_unused", "ddp_static", "ddp_backend", "local_rank"): "leave it out: finetune joins the processes itself",
    ("resume_from_checkpoint",): "leave it out: the same command resumes a run",
    ("metric_for_best", "greater_is"): "use --best-by",
    ("save_", "enable_jit", "restore_callback", "load_best"): (
        "leave it out: the best and the newest checkpoint are kept, and final/ is the best"
    ),
    ("logging_", "log_level", "disable_tqdm", "include_num"): "leave it out: every step is logged",
    ("train_sampling", "group_by", "length_column", "dataloader_drop", "dataloader_in_order", "ignore_data_skip"): (
        "leave it out: the order of the examples follows from --seed alone"
    ),
    ("fsdp", "deepspeed"): "use --shard",
    ("dataloader_persistent", "accelerator_config", "parallelism_config", "remove_unused"): (
        "leave it out: finetune deals out the micro-batches itself"
    ),
    ("label_", "average_tokens", "prediction_loss", "batch_eval", "include_for", "use_liger", "liger_", "use_cache"): (
        "leave it out: finetune computes the loss itself"
    ),
    (
        "activation_checkpointing",
        "gradient_checkpointing",
    ): "leave it out: it is turned on when the job needs it to fit",
    ("torch_compile",): "leave it out: finetune's forward is not compiled whole",
    ("push_to_hub", "hub_"): "upload final/ afterwards, with `hf upload`",
}


class Arguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        """With more than one, the Trainer would wrap the model in nn.DataParallel."""
        return min(super().n_gpu, 1)

    @property
    def device(self) -> torch.device:
        """Accelerate calls it cpu:0 among several processes, and older Trainers cannot load an optimizer onto that."""
        device = super().device
        return torch.device("cpu") if device.type == "cpu" else device


def check_arguments(settings: Settings) -> None:
    known = [each.name for each in fields(TrainingArguments)]
    for name in settings.set:
        owned = (
            "use --optim" if name == "optim" else next((fix for at, fix in OWNED.items() if name.startswith(at)), None)
        )
        if owned:
            raise InputError(f"--set {name} is not allowed", owned)
        if name not in known:
            raise InputError(
                f"--set {name}: TrainingArguments has no such field", suggestion(name, known) or "remove it"
            )
        default, value = TrainingArguments.__dataclass_fields__[name].default, settings.set[name]
        for kind, wanted in ((bool, "true or false"), (int | float, "a number")):
            if isinstance(default, kind) and not isinstance(value, kind):
                raise InputError(f"--set {name} cannot be {value!r}", f"give it {wanted}")
    names = [each.value for each in OptimizerNames]
    if settings.optim and settings.optim not in names:
        raise InputError(
            f"--optim {settings.optim} is not an optimizer that Transformers knows",
            suggestion(settings.optim, names) or f"choose from {', '.join(names)}",
        )
    if settings.optim and settings.optim.endswith(("lomo", "layerwise")):
        raise InputError(
            f"--optim {settings.optim} updates weights during the backward pass, so a step could not be "
            "cut into micro-batches",
            "use --optim adamw_bnb_8bit, or an adapter, to save memory",
        )


def default_optimizer(device: str) -> str:
    """On a CPU the 8-bit optimizer is many times slower, and it has no kernel for Apple GPUs."""
    return "adamw_bnb_8bit" if device == "cuda" else "adamw_torch_fused"


def learning_rates(settings: Settings, plan: Plan, peak: float) -> list[float]:
    """The rate of each step, from the scheduler that the Trainer will make."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
    name, options = settings.set.get("lr_scheduler_type", "cosine"), settings.set.get("lr_scheduler_kwargs")
    try:
        scheduler = get_scheduler(name, optimizer, plan.warmup_steps, plan.steps, options)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"the schedule cannot be made: {first_line(error)}", "mend --set lr_scheduler_type or _kwargs"
        ) from None
    (factor,) = getattr(scheduler, "lr_lambdas", [lambda _: 1.0])  # others follow the eval loss
    return [peak * factor(step) for step in range(plan.steps)]


def training_arguments(
    settings: Settings, plan: Plan, learning_rate: float, folder: Path, device: str, **chosen: Any
) -> Arguments:
    arguments = {
        "output_dir": str(folder),
        "seed": settings.seed,
        "use_cpu": device == "cpu",
        "dataloader_pin_memory": False,  # a batch is a few kilobytes of ids
        "max_steps": plan.steps,
        "learning_rate": learning_rate,
        "lr_scheduler_type": "cosine",
        "warmup_steps": plan.warmup_steps,
        "weight_decay": settings.weight_decay,
        "max_grad_norm": 1.0,
        # Each item of the datasets is a whole micro-batch, in the plan's order.
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "label_names": ["target_count"],
        # A callback asks for evaluations and saves. The Trainer tracks its best step only under a strategy.
        "eval_strategy": "no",
        "save_strategy": "steps",
        "save_steps": plan.steps,
        "metric_for_best_model": "eval_loss",
        "greater_is_better": False,
        # A process with no examples in a step runs no layers.
        "ddp_find_unused_parameters": True,
        "ddp_broadcast_buffers": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,
        "log_level": "error",
        "log_level_replica": "error",
        "disable_tqdm": True,
        "report_to": "none",
        "use_cache": True,  # it lands in the saved config; the forward turns the cache off for itself
    }
    try:
        made = Arguments(**{**arguments, **settings.set, **chosen})
    except (ValueError, TypeError) as error:
        raise InputError(
            f"the Trainer refuses its arguments: {first_line(error)}", "mend --set or --precision"
        ) from None
    made.mixed_precision = "fp16" if made.fp16 else "no"  # whatever `accelerate config` says
    return made
