"""Before step 1: try the worst of the run, settle what fits, and measure how long the rest will take.

It leaves no trace. Its optimizer has a learning rate of 0 and is thrown away, and the Trainer seeds again.
"""

import gc
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune import terminal
from finetune.data.encoded import Encoded, EncodedSet
from finetune.errors import InputError, first_line
from finetune.model import hardware, probes
from finetune.results import answers
from finetune.results.exam import Exam
from finetune.results.scoring import require_known_tokens
from finetune.training import ranks
from finetune.training.batches import Survey, survey
from finetune.training.checkpoints import flush_and_hash, save_companions, sealed
from finetune.training.session import Session

# The rest is for fragmentation, and for what a step allocates between two looks.
USABLE_SHARE = 0.9
SECONDS_BETWEEN_LOOKS = 0.005
# Over a run's many shapes glibc's heap fragments, and grows by about this much beyond the rehearsal's peak.
HEAP_GROWTH = 1.12
# Micro-batches are timed until there are this many, or they have taken this share of the run's time.
MOST_TIMED, TIMED_SHARE = 12, 0.08
# Compiling takes about a minute. Runs shorter than this, in seconds, would not win that back.
WORTH_COMPILING = {"cpu": 1800, "cuda": 900}
STATE_SAMPLE_BYTES = 2**27
CHECKPOINTS_AT_ONCE = 3  # the best, the newest, and the one being written


@dataclass(frozen=True)
class Estimate:
    seconds: float  # of the steps that are left, with their evaluations and saves
    peak_memory_bytes: int
    disk_bytes: int


def rehearse(session: Session, steps_done: int) -> Estimate:
    """Sets the session's token budget, accumulation, activation checkpointing and compiling."""
    with ranks.together():
        job, stage = session.job, _Stage(session)
        if job.test:
            require_known_tokens(session.model, [job.test.examples])
    with session.forward.active():
        whole = stage.fit()
        step_seconds = stage.time_steps(whole, steps_done)
        eval_seconds = stage.time_evaluation()
    eval_seconds += stage.time_answers(session.exam, eval_seconds)
    peak = stage.peak.read() * stage.growth + stage.buckets
    step_seconds = stage.settle_compiling(whole, steps_done, step_seconds)
    state = [each for one in stage.optimizer.state.values() for each in _tensors(one)]
    state_bytes = sum(each.nbytes for each in state)
    state = _sample(state)
    stage.close()

    saves = sum(step > steps_done for step in job.plan.eval_steps())
    by_the_clock = int(step_seconds / (60 * job.settings.save_minutes))
    at_once = min(saves + by_the_clock, CHECKPOINTS_AT_ONCE - len(sealed(session.folder)))
    save_seconds, disk = ranks.on_main(_rehearse_saving, session, state, state_bytes, max(at_once, min(saves, 1)))
    tested = ranks.count() * job.test.examples.lengths.sum() / job.data.valid.lengths.sum() if job.test else 0
    evaluations = saves + (not steps_done) + float(tested)
    return Estimate(step_seconds + evaluations * eval_seconds + (saves + by_the_clock) * save_seconds, int(peak), disk)


def own_capacity(device: torch.device) -> int:
    """The processes on a node share its free memory, unless each has a GPU."""
    capacity, used = hardware.memory_capacity(device), hardware.memory_in_use(device)
    return capacity if device.type == "cuda" else used + (capacity - used) // ranks.on_this_node()


def _trainable_bytes(session: Session) -> int:
    return sum(each.nbytes for each in session.model.parameters() if each.requires_grad)


def _sample(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The last of them, up to a fair size to time a save with. The first are the embeddings', and may be huge."""
    sizes = np.cumsum([each.nbytes for each in reversed(tensors)])
    return tensors[::-1][: np.searchsorted(sizes, STATE_SAMPLE_BYTES) + 1]


def _tensors(state: dict[str, Any]) -> list[torch.Tensor]:
    return [each for each in state.values() if isinstance(each, torch.Tensor)]


class _Stage:
    def __init__(self, session: Session) -> None:
        self.session, self.model, self.device = session, session.model, session.device
        self.data = session.job.data
        hardware.release_memory(self.device)
        # DDP will hold a second copy of the gradients.
        self.buckets = _trainable_bytes(session) if ranks.count() > 1 else 0
        self.capacity = own_capacity(self.device) - self.buckets
        self.growth = HEAP_GROWTH if self.device.type == "cpu" else 1.0
        self.limit = USABLE_SHARE * self.capacity / self.growth
        self.peak = hardware.PeakMemory(self.device)
        try:
            self.optimizer = session.trainer().create_optimizer()
        except (ImportError, ValueError) as error:
            raise InputError(f"--optim {session.optim} cannot be used: {first_line(error)}", "use another") from None
        for group in self.optimizer.param_groups:
            group["lr"] = 0.0

    def close(self) -> None:
        self.model.zero_grad()
        self.optimizer.state.clear()
        hardware.release_memory(self.device)

    def fit(self) -> Survey:
        """Halve the budget until the worst micro-batch fits; only then give up speed for checkpointing."""
        session, job = self.session, self.session.job
        wanted = session.max_batch_tokens
        while True:
            whole = survey(self.data.train, job.plan, session.layout)
            with ranks.together():
                fits = self._fits(whole)
            if all(ranks.gather(fits)):
                session.accumulation = whole.accumulation
                return whole
            if not job.settings.max_batch_tokens and (smaller := session.smaller_budget(whole.most_positions)):
                session.max_batch_tokens = smaller
            elif not session.activation_checkpointing and session.can_checkpoint():
                session.enable_checkpointing()
                session.max_batch_tokens = wanted
            else:
                raise ranks.shared(self._nothing_fits(session.longest))

    def _fits(self, whole: Survey) -> bool:
        train, valid = self.data.train, self.data.valid
        self.peak = hardware.PeakMemory(self.device)
        try:
            with self._watching(whole.most_positions):
                self._backward(self.session.witnesses)
                self._step()
                # The first micro-batch of a step makes the gradients; the later ones run on top of them.
                self.model.zero_grad(set_to_none=whole.accumulation == 1)
                for parts in whole.worst:
                    self._backward([*map(train.part, parts)])
                if valid.lengths.max() > max(train.lengths[parts].max() for parts in whole.worst):
                    self.session.forward.losses([valid.part(int(valid.lengths.argmax()))])
            if self.peak.read() <= self.limit:
                return True
        except (RuntimeError, MemoryError) as error:
            if not hardware.is_out_of_memory(error):
                raise
        self.model.zero_grad()
        gc.collect()  # the exception's frames hold the activations
        hardware.release_memory(self.device)
        return False

    def _nothing_fits(self, longest: int) -> InputError:
        job = self.session.job
        ways = [f"a --max-length below {longest}, with --overflow drop or split"]
        if (job.settings.max_batch_tokens or 0) > longest:
            ways = ["a smaller --max-batch-tokens, or none"]
        elif job.settings.plain:
            ways.insert(0, "leave out --plain")
        ways.append(job.weights.what_would_fit(job.method, self.session.forward.precision, self.capacity / 2))
        return InputError(
            f"a step does not fit in {terminal.size(self.capacity)} ({hardware.describe(self.device)}), even with "
            f"micro-batches of {self.session.max_batch_tokens} tokens",
            "; or ".join(ways),
        )

    @contextmanager
    def _watching(self, tokens: int) -> Iterator[None]:
        """Only CUDA fails cleanly when memory runs out. Elsewhere, give up before the system pages or kills."""
        if self.device.type == "cuda":
            yield
            return
        # The model's own loss makes a few fp32 copies of the logits with no module call between them.
        logits = 0 if self.session.forward.objective else 12 * tokens * len(self.model.get_input_embeddings().weight)
        head, looked = self.model.get_output_embeddings(), 0.0

        def look(module: torch.nn.Module, *_: Any) -> None:
            nonlocal looked
            if module is head or time.monotonic() >= looked + SECONDS_BETWEEN_LOOKS:
                looked = time.monotonic()
                if self.peak.read() + logits * (module is head) > self.limit:
                    raise MemoryError

        with torch.nn.modules.module.register_module_forward_pre_hook(look):
            yield

    def _backward(self, parts: Sequence[Encoded]) -> None:
        self.model.train()
        total, losses = self.session.forward(self.session.layout.collate(parts))
        (total / len(losses)).backward()
        self.peak.read()

    def _step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for each in self.model.parameters():
            if each.grad is not None:
                each.grad.nan_to_num_(0.0, 0.0, 0.0)  # a rate of 0 times an overflow is not 0
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        self.optimizer.step()
        self.peak.read()

    def _timed(self, action: Callable[..., Any], *arguments: Any) -> float:
        hardware.synchronize(self.device)
        start = time.perf_counter()
        action(*arguments)
        hardware.synchronize(self.device)
        return time.perf_counter() - start

    def _scaled(self, action: Callable[..., Any], data: EncodedSet, groups: list[np.ndarray], positions: int) -> float:
        """The seconds for so many positions, from some of these micro-batches. The median ignores a hiccup."""
        rates, timed = [], 0
        for group in groups[:MOST_TIMED]:
            size = self.session.layout.size(data, group).positions
            rates.append(self._timed(action, [*map(data.part, group)]) / size)
            if (timed := timed + size) >= TIMED_SHARE * positions:
                break
        return float(np.median(rates) * positions)

    def time_steps(self, whole: Survey, steps_done: int) -> float:
        """Time the micro-batches of some middling steps, and scale that by size."""
        data, plan, layout = self.data.train, self.session.job.plan, self.session.layout
        middling = np.argsort(np.abs(whole.positions - np.median(whole.positions)), kind="stable")[:MOST_TIMED]
        groups = [group for step in middling for group in layout.of_step(data, plan, int(step) + 1)[0]]

        def micro_batch(parts: Sequence[Encoded]) -> None:
            if whole.accumulation == 1:
                self.model.zero_grad()
            self._backward(parts)

        seconds = self._scaled(micro_batch, data, groups, int(whole.positions[steps_done:].sum()))
        return seconds + self._timed(self._step) * (plan.steps - steps_done)

    def time_evaluation(self) -> float:
        data, layout = self.data.valid, self.session.layout
        groups = layout.deal(data, np.arange(len(data.lengths)))[0]
        positions = sum(layout.size(data, group).positions for group in groups)
        return self._scaled(self.session.forward.losses, data, groups[(len(groups) - 1) // 2 :], positions)

    def time_answers(self, exam: Exam, eval_seconds: float) -> float:
        """Of answers that run to their limit. Prompts cost what validation tokens do; a few new tokens are timed."""
        prompts, budget = [each.prompt for each in exam.questions][:: ranks.count()], self.session.max_batch_tokens
        if not (batches := list(answers.batches(self.model, prompts, exam.limits, budget))):
            return 0.0
        tokens = 1 + exam.limits.max_new_tokens // 32
        ends = [prompts[each][-1:] for each in batches[(len(batches) - 1) // 2]]
        limits = replace(exam.limits, max_new_tokens=tokens)
        per_token = self._timed(answers.answer_all, self.session.forward, ends, limits, budget) / tokens
        reading = eval_seconds * ranks.count() * sum(map(len, prompts)) / int(self.data.valid.lengths.sum())
        return reading + per_token * sum(exam.limits.room_after(prompts[each[0]]) for each in batches)

    def settle_compiling(self, whole: Survey, steps_done: int, seconds: float) -> float:
        """Compile if that is asked for or would pay, and if it proves right. Gives the seconds of the steps."""
        session, eager, faster = self.session, self.session.forward, seconds

        def compile() -> None:
            nonlocal faster
            terminal.say("Compiling the model's blocks.")
            self.model.zero_grad()
            probes.require_compiled(eager, session.witnesses)
            session.forward = replace(eager, compiled=True)
            with session.forward.active():
                for parts in whole.worst:
                    self._backward([*map(self.data.train.part, parts)])
                faster = self.time_steps(whole, steps_done)
            if session.compile is None and faster >= seconds:
                raise probes.Declined("it was no faster")

        reason: str | None
        if session.job.settings.plain or session.compile is False:
            reason = probes.PLAIN if session.job.settings.plain else probes.NOT_WANTED
        elif not session.compile and max(ranks.gather(seconds)) < WORTH_COMPILING.get(self.device.type, np.inf):
            reason = probes.SHORT_RUN
        else:
            reason = next(filter(None, ranks.gather(probes.attempt(compile))), None)
        session.declined["compiled_blocks"] = reason
        session.forward = replace(eager, compiled=not reason)
        return seconds if reason else faster


def _rehearse_saving(
    session: Session, sample: list[torch.Tensor], state_bytes: int, checkpoints: int
) -> tuple[float, int]:
    """The seconds of one save, and the most disk that the run will take. `sample` is of the optimizer's state."""

    def require(needed: int) -> None:
        if needed > (free := shutil.disk_usage(session.folder).free):
            raise InputError(
                f"the run needs {terminal.size(needed)} of disk for {terminal.plural(checkpoints, 'checkpoint')}, "
                f"and {terminal.size(free)} is free at {session.folder}",
                "free some space, give an --output-dir on a larger disk, or train an adapter (--method lora)",
            )

    require(checkpoints * (state_bytes + _trainable_bytes(session)))
    with tempfile.TemporaryDirectory(prefix=".rehearsal-", suffix=".partial", dir=session.folder) as name:
        start = time.perf_counter()
        try:
            session.model.save_pretrained(name)
        except ValueError as error:
            raise InputError(f"this model cannot be saved: {first_line(error)}", "mend its config files") from None
        save_companions(session.job, session.model, Path(name))
        flush_and_hash(Path(name))
        model_bytes = sum(each.stat().st_size for each in Path(name).rglob("*"))
        saved = time.perf_counter()
        (state := Path(name, "state")).mkdir()
        torch.save(sample, state / "optimizer.pt")
        flush_and_hash(state)
        per_byte = (time.perf_counter() - saved) / max(1, sum(each.nbytes for each in sample))
    require(disk := checkpoints * (model_bytes + state_bytes))
    return saved - start + per_byte * state_bytes, disk
