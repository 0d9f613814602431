"""Load the model, prove its shortcuts, and run the Trainer."""

import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter
from transformers import TrainerState
from transformers.integrations import TensorBoardCallback

from finetune import allocator, terminal
from finetune.data.encoded import Encoded
from finetune.errors import Failure, Interrupted, OutOfMemory
from finetune.files import read_json, write_json
from finetune.model import hardware
from finetune.model.dither import dither
from finetune.model.load import count_parameters
from finetune.model.origin import Location
from finetune.model.probes import Probed, probe, probe_sequences
from finetune.model.targets import require_gradients
from finetune.results.exam import Exam
from finetune.results.record import VALIDATION, Run
from finetune.training import checkpoints, ranks, signals
from finetune.training.arguments import default_optimizer
from finetune.training.batches import survey
from finetune.training.build import build_model
from finetune.training.callbacks import AdaLoraBudget, Keeper, Monitor, Schedule, has_ended
from finetune.training.checkpoints import Checkpoint
from finetune.training.examiner import Examiner
from finetune.training.guard import Guard
from finetune.training.install import installed
from finetune.training.job import TrainingJob, first_budget
from finetune.training.session import Session
from finetune.training.stage import own_capacity

LIGHTER = ".lighter.json"  # left by the process that ran out of memory, for the next start


def open_session(job: TrainingJob, exam: Exam, run: Run, device: torch.device, start: Checkpoint | None) -> Session:
    """A resumed run keeps its optimizer, and on the same hardware its other choices too."""
    settings, name = job.settings, " and ".join(dict.fromkeys(ranks.gather(hardware.describe(device))))
    earlier = run.record["choices"] if start else {}
    optim = earlier.get("optim") or settings.optim or default_optimizer(device.type)
    if start and run.record["hardware"]["name"] != name:
        earlier = {}
    with ranks.together():
        precision = earlier.get("precision") or hardware.choose_precision(settings, device)
    precision = precision if len(set(ranks.gather(precision))) == 1 else "fp32"
    capacity = min(ranks.gather(own_capacity(device)))
    with ranks.together():
        job.weights.require_room(job.method, precision, optim, capacity, name)
        probed, sequences = _load_and_probe(job, run, device, precision, start)
    before = {key: each["reason"] for key, each in run.record["shortcuts"].items()} if earlier else {}
    probed = probed.without([*ranks.gather(probed.declined), before])
    run.record |= {
        "hardware": {"device": device.type, "name": name, "memory_bytes": capacity},
        "parameters": dict(zip(("trainable", "total"), count_parameters(probed.forward.model), strict=True)),
    }
    budget = settings.max_batch_tokens or earlier.get("max_batch_tokens") or first_budget(job, device.type)
    lighter = ranks.on_main(_lighter, run)
    budgeted = min(budget, lighter.get("budget", budget))
    compile = not before["compiled_blocks"] if before and settings.compile is None else settings.compile
    session = Session(job, exam, run.folder, probed.forward, optim, sequences, budgeted, probed.declined, compile)
    # Another budget is another trade between memory and speed, for the rehearsal to settle.
    kept = earlier.get("activation_checkpointing") and budget == earlier["max_batch_tokens"]
    if kept or lighter.get("checkpointing"):
        session.enable_checkpointing()
    return session


def _load_and_probe(
    job: TrainingJob, run: Run, device: torch.device, precision: str, start: Checkpoint | None
) -> tuple[Probed, list[Encoded]]:
    if device.type == "cpu":
        allocator.keep_freed_memory()
    model = build_model(job, device, precision, Location(str(start.path(run.folder))) if start else None)
    sequences = probe_sequences(
        [*map(job.data.train.part, range(min(3, len(job.data.train))))], job.data.format.max_length
    )
    probed = probe(model, precision, sequences, job.settings.plain, share=job.shares_prefixes)
    if job.method.adapter:
        require_gradients(model, probed.without_gradient)
    if not start:
        dither(model, probed.forward.precision)
    return probed, sequences


def _lighter(run: Run) -> dict[str, Any]:
    path = run.folder / LIGHTER
    return read_json(path) if path.is_file() else {}


def train(session: Session, start: Checkpoint | None) -> TrainerState:
    """Ends with a sealed checkpoint of the last step, or raises."""
    job, folder, state = session.job, session.folder, TrainerState()
    if start:
        terminal.say(f"Resuming from step {start.step} of {job.plan.steps}.")
        state = TrainerState.load_from_json(start.path(folder) / "trainer_state.json")
    ranks.on_main(_clear_the_way, session, start)
    if has_ended(job, state):
        return state
    done = state.global_step
    with ExitStack() as stack:
        stack.enter_context(_unsealed_removed(folder))
        update = stack.enter_context(terminal.progress("evaluating", job.plan.steps, done))
        schedule = Schedule(job, stack.enter_context(signals.deferred()))
        writer = stack.enter_context(_tensorboard(folder / "tb", done)) if ranks.is_main() else None
        examiner = Examiner(session, writer)
        callbacks = [Guard(session), examiner, Keeper(session), schedule, Monitor(session, update)]
        if job.method.name.endswith("adalora"):
            callbacks.insert(0, AdaLoraBudget(session))
        if writer:
            callbacks.append(TensorBoardCallback(writer))
        stack.enter_context(installed(session.forward, examiner.seen))
        trainer = session.trainer(callbacks, eval_on_start=not start)
        try:
            trainer.train(resume_from_checkpoint=str(start.path(folder)) if start else None)
        except (RuntimeError, MemoryError) as error:
            if not hardware.is_out_of_memory(error):
                raise
            raise _out_of_memory(session, trainer.state.global_step) from None
    if schedule.signal is not None and not has_ended(job, trainer.state):
        raise ranks.shared(Interrupted(schedule.signal))
    return trainer.state


def _clear_the_way(session: Session, start: Checkpoint | None) -> None:
    (session.folder / LIGHTER).unlink(missing_ok=True)  # run.json has its choices by now
    checkpoints.prune(session.folder)  # a kill may have come just after a seal
    copy = session.folder / f".{VALIDATION}.partial"
    shutil.copyfile(session.job.data.cache / "valid.arrow", copy)
    copy.replace(session.folder / VALIDATION)
    if start and session.forward.precision != "fp16":
        # From other hardware. The Trainer would load it into a loss scaler that this run does not have.
        checkpoints.forget(session.folder, start, "scaler.pt")


@contextmanager
def _tensorboard(path: Path, steps_done: int) -> Iterator[SummaryWriter]:
    # Event files are read in the order of their names, which tell the time only to the second.
    while any(path.glob(f"*.{int(time.time())}.*")):
        time.sleep(0.05)
    # The writer's thread hands a full disk on to this one, and would print it as well.
    hook = threading.excepthook
    threading.excepthook = lambda caught: None if isinstance(caught.exc_value, OSError) else hook(caught)
    try:
        # TensorBoard forgets what an earlier process logged from this step on.
        with SummaryWriter(str(path), purge_step=steps_done + 1 if steps_done else 0) as writer:
            yield writer
    finally:
        threading.excepthook = hook


@contextmanager
def _unsealed_removed(folder: Path) -> Iterator[None]:
    """What a failed save leaves behind may be what fills the disk."""
    try:
        yield
    finally:
        if ranks.is_main():
            checkpoints.remove_unsealed(folder)


def _out_of_memory(session: Session, steps_done: int) -> Failure:
    whole = survey(session.job.data.train, session.job.plan, session.layout)
    what = f"memory ran out after step {steps_done}, with micro-batches of up to {session.max_batch_tokens:,} tokens"
    checkpointing = session.activation_checkpointing
    if budget := session.smaller_budget(whole.most_positions):
        change = f"micro-batches of up to {budget:,} tokens"
    elif not checkpointing and session.can_checkpoint():
        budget, checkpointing, change = session.max_batch_tokens, True, "activation checkpointing"
    else:
        return Failure(
            f"{what}, and they can be no smaller",
            "free the memory that other programs hold, or move to a larger device; the same command resumes the run",
        )
    write_json(session.folder / LIGHTER, {"budget": budget, "checkpointing": checkpointing})
    return OutOfMemory(what, f"the next start carries on from the last checkpoint, with {change}")
