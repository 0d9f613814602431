"""What happens around the Trainer's steps: when to evaluate, save and stop, and what is shown."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from finetune import terminal
from finetune.errors import Failure
from finetune.model.hardware import PeakMemory
from finetune.training import checkpoints
from finetune.training.batches import step_totals
from finetune.training.session import Session

# The loss scale starts at 2**16 and halves with each skipped step; by now it is far below 1.
MOST_SKIPPED_IN_A_ROW = 20


class Schedule(TrainerCallback):
    """Evaluates and saves by step number, and saves and stops after a signal."""

    def __init__(self, eval_steps: list[int]) -> None:
        self.eval_steps = set(eval_steps)
        self.signal: int | None = None

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_evaluate = state.global_step in self.eval_steps
        control.should_save = control.should_evaluate or self.signal is not None
        control.should_training_stop |= self.signal is not None

    @contextmanager
    def listening(self) -> Iterator[None]:
        def note(number: int, _: Any) -> None:
            if self.signal is not None and number == signal.SIGINT:
                raise KeyboardInterrupt
            self.signal = number
            terminal.say("Finishing this step and saving. Ctrl-C again leaves at once.")

        main = threading.current_thread() is threading.main_thread()
        before = {each: signal.signal(each, note) for each in (signal.SIGINT, signal.SIGTERM) if main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


class Keeper(TrainerCallback):
    """Completes each checkpoint, and only then lets older ones go."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        session, step = self.session, state.global_step
        path = session.folder / f"checkpoint-{step}"
        checkpoints.save_companions(session.job, session.model, path)
        eval_loss = state.log_history[-1].get("eval_loss")
        checkpoints.seal(path, step, eval_loss, session.forward.losses(session.witnesses).tolist())
        checkpoints.prune(session.folder)


class Guard(TrainerCallback):
    """Stops a run whose numbers have broken, before they reach a checkpoint."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.skipped_in_a_row = 0

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any) -> None:
        step = state.global_step
        for key, name in (("loss", "loss"), ("eval_loss", "eval loss")):
            if not math.isfinite(logs.get(key, 0.0)):
                raise self._failure(step, f"the {name} is {logs[key]}")
        if "grad_norm" not in logs:
            return
        if math.isfinite(logs["grad_norm"]):
            self.skipped_in_a_row = 0
        elif self.session.forward.precision != "fp16":
            raise self._failure(step, f"the gradient's norm is {logs['grad_norm']}")
        else:
            state.log_history[-1] |= {"skipped": True, "grad_norm": None}
            self.skipped_in_a_row += 1
            if self.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
                raise self._failure(step, f"the gradient has overflowed fp16 {self.skipped_in_a_row} times in a row")

    def _failure(self, step: int, what: str) -> Failure:
        job, kept = self.session.job, checkpoints.sealed(self.session.folder)
        lines = [f"at step {step} {what}"]
        if step:
            parts = job.data.train.parts_of(job.plan.examples_of(step))
            sources = dict.fromkeys(job.data.train.part(each).source for each in parts)
            lines.append(f"its examples: {', '.join(sources)}")
        lines.append(
            f"the last good checkpoint is {kept[-1].path(self.session.folder)}" if kept else "no checkpoint was due yet"
        )
        precision = ", or --precision bf16 or fp32" if self.session.forward.precision == "fp16" else ""
        return Failure("\n  ".join(lines), f"look at those examples, and try a lower --learning-rate{precision}")


class Monitor(TrainerCallback):
    """Adds speed and memory to each step's log, ahead of TensorBoard, and shows the progress."""

    def __init__(self, session: Session, update: Callable[..., None]) -> None:
        job = session.job
        self.tokens = step_totals(job.data.train, job.plan, job.data.train.lengths)
        self.memory = PeakMemory(session.device)
        self.update = update
        self.began = self.mark = self.printed = time.perf_counter()

    def restart_clock(self, *_: Any, **__: Any) -> None:
        self.mark = time.perf_counter()

    on_evaluate = on_save = restart_clock

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.restart_clock()
        self.began = self.mark - max((each.get("elapsed", 0.0) for each in state.log_history), default=0.0)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.memory.read()

    on_pre_optimizer_step = on_substep_end

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any) -> None:
        step, now = state.global_step, time.perf_counter()
        place = f"step {step:>{len(str(state.max_steps))}}/{state.max_steps}"
        if "eval_loss" in logs:
            terminal.say(f"{place}  eval loss {logs['eval_loss']:.4f}")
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
        self.folder, self.tuner = session.folder, session.model.base_model
        self.config = session.model.active_peft_config
        self.pattern = self.config.rank_pattern

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step:
            self.pattern, *scores = torch.load(self.folder / f"checkpoint-{state.global_step}" / self.FILE, args.device)
            vars(self.tuner.rankallocator).update(zip(self.SCORES, scores, strict=True))

    def on_optimizer_step(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Left in the config, the pattern would shrink the saved layers, and the optimizer could not resume.
        kept, self.config.rank_pattern = self.config.rank_pattern, self.pattern
        self.tuner.update_and_allocate(state.global_step + 1)
        self.pattern, self.config.rank_pattern = self.config.rank_pattern, kept

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        scores = [getattr(self.tuner.rankallocator, name) for name in self.SCORES]
        torch.save([self.pattern, *scores], self.folder / f"checkpoint-{state.global_step}" / self.FILE)
