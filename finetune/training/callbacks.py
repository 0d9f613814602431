"""What happens around the Trainer's steps: when to evaluate, save and stop, and what is shown."""

import math
import shutil
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from finetune import terminal
from finetune.model.hardware import PeakMemory
from finetune.training import checkpoints, guard, ranks, sharding
from finetune.training.batches import step_totals
from finetune.training.job import TrainingJob
from finetune.training.session import Session


def merit(job: TrainingJob, entry: dict[str, Any]) -> float:
    """What counts before the eval loss, in the choice of the best."""
    return entry.get("eval_accuracy", 0.0) if job.settings.best_by == "metric" else 0.0


def has_ended(job: TrainingJob, state: TrainerState) -> bool:
    """It follows from the log alone, so a resumed run stops early just where an unbroken one does."""
    evaluations = [each for each in state.log_history if "eval_loss" in each and each["step"]]
    standings = [(-merit(job, each), each["eval_loss"]) for each in evaluations]
    since_best = len(standings) - 1 - standings.index(min(standings)) if standings else 0
    return state.global_step >= job.plan.steps or since_best >= (job.settings.early_stopping or math.inf)


class Schedule(TrainerCallback):
    """Evaluates by step number; saves then, by the clock and after a signal; and stops."""

    def __init__(self, job: TrainingJob, received: list[int]) -> None:
        self.job, self.eval_steps = job, set(job.plan.eval_steps())
        self.received = received
        self.signal: int | None = None  # one that any of the processes has received
        self.saved = time.monotonic()

    def _agree(self, control: TrainerControl) -> bool:
        """Whether a save is due."""
        late = time.monotonic() >= self.saved + 60 * self.job.settings.save_minutes
        news = ranks.gather((self.received[:1], late))
        self.signal = next((number for numbers, _ in news for number in numbers), None)
        control.should_training_stop |= self.signal is not None
        return self.signal is not None or any(late for _, late in news)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_evaluate = state.global_step in self.eval_steps
        control.should_save = self._agree(control) or control.should_evaluate

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._agree(control)  # after a signal during the evaluation or the save, no further step is needed
        self.saved = time.monotonic()
        control.should_training_stop |= has_ended(self.job, state)


class Keeper(TrainerCallback):
    """Completes each checkpoint, and only then lets older ones go."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.session.sharded and ranks.is_main():  # every process has read it by now
            shutil.rmtree(self.session.folder / sharding.RESUMING, ignore_errors=True)

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        session = self.session
        ranks.gather(None)  # each process writes its own random state
        witness = session.with_the_model(lambda: session.forward.losses(session.witnesses).cpu())
        ranks.on_main(self._complete, state, witness)

    def _complete(self, state: TrainerState, witness: torch.Tensor) -> None:
        session, step, history = self.session, state.global_step, state.log_history
        if not witness.isfinite().all():
            raise guard.failure(session, step, "the update has broken the weights")
        checkpoint = checkpoints.Checkpoint(
            step,
            history[-1].get("eval_loss"),
            witness.tolist(),
            {},
            guard.looks_wrong(history),
            merit(session.job, history[-1]),
        )
        sharding.to_the_usual_form(checkpoint.path(session.folder))
        checkpoints.save_companions(session.job, session.model, checkpoint.path(session.folder))
        checkpoints.seal(session.folder, checkpoint)
        checkpoints.prune(session.folder)


class Monitor(TrainerCallback):
    """Adds speed and memory to each step's log, ahead of TensorBoard, and shows the progress."""

    def __init__(self, session: Session, update: Callable[..., None]) -> None:
        job = session.job
        self.session = session
        self.tokens = step_totals(job.data.train, job.plan, job.data.train.lengths)
        self.memory = PeakMemory(session.device)
        self.update = update
        self.began = self.mark = self.printed = time.perf_counter()

    def restart_clock(self, *_: Any, **__: Any) -> None:
        self.mark = time.perf_counter()

    on_evaluate = on_save = restart_clock

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.session.history = state.log_history
        self.restart_clock()
        self.began = self.mark - max((each.get("elapsed", 0.0) for each in state.log_history), default=0.0)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.memory.read()

    on_pre_optimizer_step = on_substep_end

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any) -> None:
        step, now = state.global_step, time.perf_counter()
        place = f"step {step:>{len(str(state.max_steps))}}/{state.max_steps}"
        if "eval_loss" in logs:
            accuracy = f"  accuracy {logs['eval_accuracy']:.1%}" if "eval_accuracy" in logs else ""
            terminal.say(f"{place}  eval loss {logs['eval_loss']:.4f}{accuracy}")
            for key in ("eval_samples_per_second", "eval_steps_per_second", "eval_model_preparation_time"):
                logs.pop(key, None)  # the Trainer's "samples" are micro-batches
        elif "loss" in logs:
            tokens, seconds, peak = int(self.tokens[step - 1]), now - self.mark, self.memory.read()
            logs |= {"tokens_per_second": tokens / seconds, "peak_memory_gb": peak / 1e9}
            state.log_history[-1] |= {"tokens": tokens, "seconds": seconds, "peak_memory_bytes": peak}
            state.log_history[-1]["elapsed"] = now - self.began
            status = f"loss {logs['loss']:.4f}  {tokens / seconds:,.0f} tokens/s"
            self.update(step, status)
            if not terminal.console.is_terminal and now > self.printed + 30:
                left = seconds / tokens * self.tokens[step:].sum()
                terminal.say(f"{place}  {status}  {terminal.duration(left)} left")
                self.printed = now
            self.restart_clock()
        else:
            logs.clear()  # the closing summary counts micro-batches too


class AdaLoraBudget(TrainerCallback):
    """AdaLoRA moves rank between layers after each step, while the gradients are still there."""

    SCORES = ("ipt", "exp_avg_ipt", "exp_avg_unc")
    FILE = "adalora.state"

    def __init__(self, session: Session) -> None:
        self.folder, self.device, self.tuner = session.folder, session.device, session.model.base_model
        self.config = session.model.active_peft_config
        self.pattern = self.config.rank_pattern

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step:
            self.pattern, *scores = torch.load(self.folder / f"checkpoint-{state.global_step}" / self.FILE, self.device)
            vars(self.tuner.rankallocator).update(zip(self.SCORES, scores, strict=True))

    def on_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Left in the config, the pattern would shrink the saved layers, and the optimizer could not resume.
        kept, self.config.rank_pattern = self.config.rank_pattern, self.pattern
        self.tuner.update_and_allocate(state.global_step + 1)
        self.pattern, self.config.rank_pattern = self.config.rank_pattern, kept

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        scores = [getattr(self.tuner.rankallocator, name) for name in self.SCORES]
        if ranks.is_main():
            torch.save([self.pattern, *scores], self.folder / f"checkpoint-{state.global_step}" / self.FILE)
