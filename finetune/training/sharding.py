"""When a job is sharded, and how it is loaded and handed to the Trainer.

A checkpoint has one form, sharded or not, so a run can move between the two.
"""

import gc
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import save_fsdp_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from transformers import Trainer, TrainingArguments

from finetune import allocator, terminal
from finetune.errors import InputError
from finetune.model import hardware, shards
from finetune.model.compile import blocks
from finetune.model.forward import Model
from finetune.model.load import is_quantised, skeleton
from finetune.training import ranks
from finetune.training.job import TrainingJob

OPTIMIZERS = ("adamw_torch_fused", "adamw_torch")
# A whole model that takes more of a device than this leaves too little for activations.
MOST_FOR_A_WHOLE_MODEL = 0.75
FIRST_BUDGET = 8192
SLOWEST_DISK = 2 * 10**7  # bytes a second; the others wait in a collective while the first process writes or reads
# The Trainer's names under FSDP. The first repeats the safetensors files.
MODEL_COPY, OPTIMIZER = "pytorch_model_fsdp.bin", "optimizer.bin"
USUAL_OPTIMIZER = "optimizer.pt"
RESUMING = ".resuming.partial"


def is_needed(job: TrainingJob, precision: str, optim: str, capacity: int) -> bool:
    second_gradients = 0 if job.method.adapter else 4 * job.weights.text  # DDP's
    needed = job.weights.floor(job.method, precision, optim) + second_gradients
    return ranks.count() > 1 and needed > MOST_FOR_A_WHOLE_MODEL * capacity


def obstacle(job: TrainingJob, optim: str, devices: list[str]) -> InputError | None:
    """What keeps this job from being sharded."""
    if ranks.count() == 1:
        return InputError("--shard true needs several processes", "use several GPUs, or leave it out")
    if job.method.name not in ("full", "lora") or is_quantised(job.origin):
        what = "a quantised model" if job.method.name == "lora" else f"the method {job.method.name}"
        return InputError(f"{what} cannot be sharded", "use --method full or lora, on a model in 16 or 32 bits")
    if optim not in OPTIMIZERS:
        return InputError(
            f"this run's optimizer, {optim}, cannot update sharded weights",
            f"use --optim {OPTIMIZERS[0]}; a run keeps its optimizer, so that starts a new one",
        )
    if len(devices) > 1:
        return InputError(f"a model cannot be sharded over {' and '.join(devices)}", "use devices of one kind")
    if not hasattr(FSDPModule, "reset_iter_state"):
        return InputError(f"torch {torch.__version__} is too old to shard a model", "install torch 2.13 or later")
    if not blocks(skeleton(job.origin)):
        return InputError("this model has no repeated blocks that Transformers marks, to shard", "use --method qlora")
    return None


def load(job: TrainingJob, device: torch.device, precision: str, on_the_host: Callable[[], Model]) -> Model:
    """Each process loads the whole model and keeps its share, so those on a node take turns if memory is short."""
    size = job.weights.total * job.method.base_dtype(precision).itemsize
    saving = size if job.method.adapter else 8 * job.weights.text  # the first process gathers AdamW's state
    free = min(ranks.gather(hardware.free_host_memory()))
    if (needed := max(size, saving)) > free:
        problem = f"loading and saving this model takes {terminal.size(needed)} of the host's memory"
        raise InputError(f"{problem}, and {terminal.size(free)} is free", "use a machine with more")
    mesh, at_once = init_device_mesh(device.type, (ranks.count(),)), max(1, free // (2 * size))
    turns = range(0, max(ranks.gather(ranks.on_this_node())), at_once)
    terminal.say(f"Loading the model on the host{f', in {len(turns)} turns,' * (len(turns) > 1)} to shard it.")
    ranks.allow_for(saving / SLOWEST_DISK)
    for turn in turns:
        with ranks.together():
            if turn <= ranks.place_on_this_node() < turn + at_once:
                shards.shard(model := on_the_host(), mesh)
                gc.collect()
                allocator.release_freed_memory()
    return model


def arguments() -> dict[str, Any]:
    return {
        "fsdp": True,
        "fsdp_config": {"version": 2, "state_dict_type": "FULL_STATE_DICT", "auto_wrap_policy": "NO_WRAP"},
        # Else every process would hold the whole gradient until the step's last micro-batch.
        "accelerator_config": {"gradient_accumulation_kwargs": {"sync_each_batch": True}},
    }


@contextmanager
def switched_on(arguments: TrainingArguments) -> Iterator[None]:
    """Around the making of the Trainer. Accelerate turns FSDP on for accelerators only, though it works on a CPU."""
    if arguments.fsdp and arguments.use_cpu:
        state = Accelerator(cpu=True, mixed_precision="no").state
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
    try:
        yield
    finally:
        os.environ.pop("ACCELERATE_USE_FSDP", None)  # Accelerate's mark would pass to the next run of this process


def to_the_usual_form(checkpoint: Path) -> None:
    """The optimizer's state is by name and not by number, but in the same order, and that is all that torch reads."""
    if (checkpoint / OPTIMIZER).exists():
        (checkpoint / MODEL_COPY).unlink()
        (checkpoint / OPTIMIZER).rename(checkpoint / USUAL_OPTIMIZER)


def to_resume_from(trainer: Trainer, checkpoint: Path) -> Path:
    """A sharded model has the checkpoint's weights already, but the Trainer wants them and the rest in its own form."""
    model: Model = trainer.model
    if not shards.is_sharded(model):
        return checkpoint
    scratch = checkpoint.with_name(RESUMING)
    names = {each: name for name, each in model.named_parameters()}
    groups = [[names[each] for each in group["params"]] for group in trainer.create_optimizer().param_groups]
    ranks.on_main(_write_state, checkpoint, scratch, groups)
    accelerator = trainer.accelerator
    save_fsdp_model(accelerator.state.fsdp_plugin, accelerator, model, str(scratch), adapter_only=True)
    ranks.gather(None)
    return scratch


def _write_state(checkpoint: Path, scratch: Path, groups: list[list[str]]) -> None:
    scratch.mkdir(exist_ok=True)
    for pattern in ("scheduler.pt", "scaler.pt", "rng_state*", "trainer_state.json"):
        for each in checkpoint.glob(pattern):
            shutil.copy(each, scratch)
    saved = torch.load(checkpoint / USUAL_OPTIMIZER, "cpu", weights_only=True, mmap=True)
    names: dict[int | str, str] = {}
    for group, named in zip(saved["param_groups"], groups, strict=True):
        names |= dict(zip(group["params"], named, strict=True))
        group["params"] = named
    saved["state"] = {names[key]: value for key, value in saved["state"].items()}
    torch.save(saved, scratch / OPTIMIZER)
