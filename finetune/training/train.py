"""Load the model, prove its shortcuts, and run the Trainer."""

import torch
from torch.utils.tensorboard import SummaryWriter
from transformers.integrations import TensorBoardCallback

from finetune import terminal
from finetune.errors import Interrupted
from finetune.model import hardware
from finetune.model.load import count_parameters
from finetune.model.origin import Location
from finetune.model.probes import probe, probe_sequences
from finetune.model.targets import require_gradients
from finetune.results.record import Run
from finetune.training.arguments import default_optimizer
from finetune.training.build import build_model
from finetune.training.callbacks import AdaLoraBudget, Guard, Keeper, Monitor, Schedule
from finetune.training.checkpoints import Checkpoint
from finetune.training.install import installed
from finetune.training.job import TrainingJob, first_budget
from finetune.training.session import Session


def open_session(job: TrainingJob, run: Run, device: torch.device, start: Checkpoint | None) -> Session:
    """A resumed run keeps its optimizer, and on the same hardware its other choices too."""
    settings, name = job.settings, hardware.describe(device)
    earlier = run.record["choices"] if start else {}
    optim = earlier.get("optim") or settings.optim or default_optimizer(device.type)
    if start and run.record["hardware"]["name"] != name:
        earlier = {}
    precision = earlier.get("precision") or hardware.choose_precision(settings, device)
    capacity = hardware.memory_capacity(device)
    job.weights.require_room(job.method, precision, optim, capacity, name)

    hardware.keep_freed_memory()
    model = build_model(job, device, precision, Location(str(start.path(run.folder))) if start else None)
    sequences = probe_sequences(
        [*map(job.data.train.part, range(min(3, len(job.data.train))))], job.data.format.max_length
    )
    probed = probe(model, precision, sequences, settings.plain, share=job.shares_prefixes)
    if job.method.adapter:
        require_gradients(model, probed.without_gradient)
    run.record |= {
        "hardware": {"device": device.type, "name": name, "memory_bytes": capacity},
        "parameters": dict(zip(("trainable", "total"), count_parameters(model), strict=True)),
        "shortcuts": {key: {"on": not reason, "reason": reason} for key, reason in probed.declined.items()},
    }
    budget = settings.max_batch_tokens or earlier.get("max_batch_tokens") or first_budget(job, device.type)
    return Session(job, run.folder, probed.forward, optim, sequences, budget)


def train(session: Session, start: Checkpoint | None) -> None:
    """Ends with a sealed checkpoint of the last step, or raises."""
    plan, done = session.job.plan, start.step if start else 0
    if start:
        terminal.say(f"Resuming from step {done} of {plan.steps}.")
    if done == plan.steps:
        return
    schedule = Schedule(plan.eval_steps())
    # TensorBoard forgets what an earlier process logged from this step on.
    writer = SummaryWriter(str(session.folder / "tb"), purge_step=done + 1 if done else 0)
    with writer, terminal.progress("evaluating", plan.steps, done) as update:
        callbacks = [schedule, Guard(session), Keeper(session), Monitor(session, update), TensorBoardCallback(writer)]
        if session.job.method.name.endswith("adalora"):
            callbacks.insert(0, AdaLoraBudget(session))
        with installed(session.forward), schedule.listening():
            trainer = session.trainer(callbacks, eval_on_start=not start)
            trainer.train(resume_from_checkpoint=str(start.path(session.folder)) if start else None)
    if schedule.signal is not None and trainer.state.global_step < plan.steps:
        raise Interrupted(schedule.signal)
