"""Before step 1: try the worst of the run, settle what fits, and measure how long the rest will take.

It leaves no trace. Its optimizer has a learning rate of 0 and is thrown away, and the Trainer seeds again.
"""

import shutil
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune import terminal
from finetune.errors import InputError, first_line
from finetune.model import probes, shards
from finetune.results.scoring import require_known_tokens
from finetune.training import lighter, ranks
from finetune.training.batches import Survey
from finetune.training.checkpoints import flush_and_hash, save_companions, sealed
from finetune.training.session import Session
from finetune.training.stage import Stage, trainable_bytes
from finetune.training.timing import time_answers, time_evaluation, time_steps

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
        job, stage = session.job, Stage(session)
        if job.test:
            require_known_tokens(session.model, [job.test.examples])
    with lighter.next_time(session, lambda: "in the rehearsal"), session.forward.active():
        whole = stage.fit()
        step_seconds = time_steps(stage, whole, steps_done)
        eval_seconds = time_evaluation(stage)
    eval_seconds += time_answers(stage, session.exam, eval_seconds)
    peak = stage.peak.read() * stage.growth + stage.buckets
    step_seconds = _settle_compiling(stage, whole, steps_done, step_seconds)
    state = [each for one in stage.optimizer.state.values() for each in _tensors(one)]
    state_bytes = sum(each.nbytes for each in state)
    state = _sample([*map(shards.local, state)])
    stage.close()

    saves = sum(step > steps_done for step in job.plan.eval_steps())
    by_the_clock = int(step_seconds / (60 * job.settings.save_minutes))
    at_once = min(saves + by_the_clock, CHECKPOINTS_AT_ONCE - len(sealed(session.folder)))
    at_once, weights = max(at_once, min(saves, 1)), shards.whole_state(session.model)
    save_seconds, disk = ranks.on_main(_rehearse_saving, session, weights, state, state_bytes, at_once)
    tested = ranks.count() * job.test.examples.lengths.sum() / job.data.valid.lengths.sum() if job.test else 0
    evaluations = saves + (not steps_done) + float(tested)
    return Estimate(step_seconds + evaluations * eval_seconds + (saves + by_the_clock) * save_seconds, int(peak), disk)


def _sample(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """The last of them, up to a fair size to time a save with. The first are the embeddings', and may be huge."""
    sizes = np.cumsum([each.nbytes for each in reversed(tensors)])
    return tensors[::-1][: np.searchsorted(sizes, STATE_SAMPLE_BYTES) + 1]


def _tensors(state: dict[str, Any]) -> list[torch.Tensor]:
    return [each for each in state.values() if isinstance(each, torch.Tensor)]


def _settle_compiling(stage: Stage, whole: Survey, steps_done: int, seconds: float) -> float:
    """Compile if that is asked for or would pay, and if it proves right. Gives the seconds of the steps."""
    session, eager, faster = stage.session, stage.session.forward, seconds

    def compile() -> None:
        nonlocal faster
        terminal.say("Compiling the model's blocks.")
        stage.model.zero_grad()
        probes.require_compiled(eager, session.witnesses)
        session.forward = replace(eager, compiled=True)
        with session.forward.active():
            for parts in whole.worst:
                stage.backward([*map(stage.data.train.part, parts)])
            faster = time_steps(stage, whole, steps_done)
        if session.compile is None and faster >= seconds:
            raise probes.Declined("it was no faster")

    reason: str | None
    if session.job.settings.plain or session.compile is False:
        reason = probes.PLAIN if session.job.settings.plain else probes.NOT_WANTED
    elif not session.compile and max(ranks.gather(seconds)) < WORTH_COMPILING.get(stage.device.type, np.inf):
        reason = probes.SHORT_RUN
    else:
        reason = next(filter(None, ranks.gather(probes.attempt(compile, may_not_fit=True))), None)
    session.declined["compiled_blocks"] = reason
    session.forward = replace(eager, compiled=not reason)
    return seconds if reason else faster


def _rehearse_saving(
    session: Session, weights: dict[str, Any] | None, sample: list[torch.Tensor], state_bytes: int, checkpoints: int
) -> tuple[float, int]:
    """The seconds of one save, and the most disk that the run will take. `sample` is of the optimizer's state."""

    def require(needed: int) -> None:
        if needed > (free := shutil.disk_usage(session.folder).free):
            raise InputError(
                f"the run needs {terminal.size(needed)} of disk for {terminal.plural(checkpoints, 'checkpoint')}, "
                f"and {terminal.size(free)} is free at {session.folder}",
                "free some space, give an --output-dir on a larger disk, or train an adapter (--method lora)",
            )

    require(checkpoints * (state_bytes + trainable_bytes(session)))
    with tempfile.TemporaryDirectory(prefix=".rehearsal-", suffix=".partial", dir=session.folder) as name:
        start = time.perf_counter()
        try:
            session.model.save_pretrained(name, state_dict=weights)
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
    # Under FSDP, the Trainer writes the weights twice.
    require(disk := checkpoints * (model_bytes + state_bytes) + session.sharded * model_bytes)
    return saved - start + per_byte * state_bytes, disk
