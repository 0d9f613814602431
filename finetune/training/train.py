"""Run the Trainer."""

import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from transformers import TrainerState
from transformers.integrations import TensorBoardCallback

from finetune import terminal
from finetune.errors import Interrupted
from finetune.results.record import VALIDATION
from finetune.training import checkpoints, lighter, ranks, sharding, signals
from finetune.training.callbacks import AdaLoraBudget, Keeper, Monitor, Schedule, has_ended
from finetune.training.checkpoints import Checkpoint
from finetune.training.examiner import Examiner
from finetune.training.guard import Guard
from finetune.training.install import installed
from finetune.training.session import Session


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
        stack.enter_context(installed(session.forward, session.witnesses, examiner.seen))
        trainer = session.trainer(callbacks, eval_on_start=not start)
        resumed = start and str(sharding.to_resume_from(trainer, start.path(folder)))
        with lighter.next_time(session, lambda: f"after step {trainer.state.global_step}"):
            trainer.train(resume_from_checkpoint=resumed)
    if schedule.signal is not None and not has_ended(job, trainer.state):
        raise ranks.shared(Interrupted(schedule.signal))
    return trainer.state


def _clear_the_way(session: Session, start: Checkpoint | None) -> None:
    (session.folder / lighter.FILE).unlink(missing_ok=True)  # run.json has its choices by now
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
