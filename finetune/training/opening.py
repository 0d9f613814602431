"""Load the model, whole or in shards, and prove its shortcuts."""

from typing import Any

import torch

from finetune import allocator
from finetune.data.encoded import Encoded
from finetune.errors import Failure
from finetune.model import hardware, shards
from finetune.model.dither import dither
from finetune.model.forward import Model
from finetune.model.load import count_parameters
from finetune.model.origin import Location
from finetune.model.probes import Probed, probe, probe_sequences
from finetune.model.targets import require_gradients
from finetune.results.exam import Exam
from finetune.results.record import Run
from finetune.training import lighter, ranks, sharding
from finetune.training.arguments import default_optimizer
from finetune.training.build import build_model
from finetune.training.checkpoints import Checkpoint
from finetune.training.job import TrainingJob, first_budget
from finetune.training.session import Session
from finetune.training.stage import own_capacity


def open_session(job: TrainingJob, exam: Exam, run: Run, device: torch.device, start: Checkpoint | None) -> Session:
    """A resumed run keeps its optimizer, and on the same hardware its other choices too."""
    settings, devices = job.settings, list(dict.fromkeys(ranks.gather(hardware.describe(device))))
    name, earlier = " and ".join(devices), run.record["choices"] if start else {}
    fixed_optim = earlier.get("optim") or settings.optim
    if start and run.record["hardware"]["name"] != name:
        earlier = {}
    with ranks.together():
        precision = earlier.get("precision") or hardware.choose_precision(settings, device)
    precision = precision if len(set(ranks.gather(precision))) == 1 else "fp32"
    capacity = min(ranks.gather(own_capacity(device)))
    with ranks.together():
        sharded, optim = _place(job, earlier, fixed_optim, precision, device, devices, capacity)
    checkpoint = Location(str(start.path(run.folder))) if start else None
    with hardware.out_of_memory_as(lambda: _no_room(name)):
        probed, sequences = _load_and_probe(job, device, precision, checkpoint, sharded)
    before = {key: each["reason"] for key, each in run.record["shortcuts"].items()} if earlier else {}
    probed = probed.without([*ranks.gather(probed.declined), before])
    run.record |= {
        "hardware": {"device": device.type, "name": name, "memory_bytes": capacity},
        "parameters": dict(zip(("trainable", "total"), count_parameters(probed.forward.model), strict=True)),
    }
    first = first_budget(job, device.type, probed.forward.precision)
    first = min(first, sharding.FIRST_BUDGET) if sharded else first
    budget = settings.max_batch_tokens or earlier.get("max_batch_tokens") or first
    lightened = ranks.on_main(lighter.left_in, run.folder)
    budgeted = min(budget, lightened.get("budget", budget))
    compile = not before["compiled_blocks"] if before and settings.compile is None else settings.compile
    session = Session(job, exam, run.folder, probed.forward, optim, sequences, budgeted, probed.declined, compile)
    # Another budget is another trade between memory and speed, for the rehearsal to settle.
    kept = earlier.get("activation_checkpointing") and budget == earlier["max_batch_tokens"]
    # Mixed precision would keep a 16-bit copy of every gathered weight for the backward pass.
    if kept or lightened.get("checkpointing") or (sharded and session.can_checkpoint()):
        session.enable_checkpointing()
    return session


def _place(
    job: TrainingJob,
    earlier: dict[str, Any],
    optim: str | None,
    precision: str,
    device: torch.device,
    devices: list[str],
    capacity: int,
) -> tuple[bool, str]:
    """Whether the model is sharded, and the optimizer. A model that cannot be sharded may still just fit whole."""
    if_whole, if_sharded = optim or default_optimizer(device.type), optim or sharding.OPTIMIZERS[0]
    wanted = job.settings.shard
    if wanted is None and earlier.get("processes") == ranks.count():
        wanted = earlier.get("sharded", False)
    if wanted is None:
        wanted = sharding.is_needed(job, precision, if_whole, capacity)
    obstacle = sharding.obstacle(job, if_sharded, devices) if wanted else None
    if obstacle and (job.settings.shard or job.weights.floor(job.method, precision, if_whole) > capacity):
        raise obstacle
    sharded = wanted and not obstacle
    optim, shares = (if_sharded, ranks.count()) if sharded else (if_whole, 1)
    job.weights.require_room(job.method, precision, optim, capacity, " and ".join(devices), shares)
    return sharded, optim


def _no_room(device: str) -> Failure:
    return Failure(
        f"memory ran out while the model was loaded and probed ({device})",
        "free the memory that other programs hold, or use a larger device, more of them, or --method qlora",
    )


def _load_and_probe(
    job: TrainingJob, device: torch.device, precision: str, checkpoint: Location | None, sharded: bool
) -> tuple[Probed, list[Encoded]]:
    def on_the_host() -> Model:
        model = build_model(job, torch.device("cpu"), precision, checkpoint)
        if not checkpoint:
            dither(model, precision)
        return model

    if device.type == "cpu":
        allocator.keep_freed_memory()
    sequences = probe_sequences(
        [*map(job.data.train.part, range(min(3, len(job.data.train))))], job.data.format.max_length
    )
    with ranks.together(in_step=sharded):
        if sharded:
            model = sharding.load(job, device, precision, on_the_host)
        else:
            model = build_model(job, device, precision, checkpoint)
        probed = probe(model, precision, sequences, job.settings.plain, share=job.shares_prefixes)
        if job.method.adapter:
            require_gradients(model, probed.without_gradient)
        shards.expect_unlike_inputs(model)
        if not checkpoint and not sharded:
            dither(model, probed.forward.precision)
    return probed, sequences
