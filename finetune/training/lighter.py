"""When memory runs out, the process leaves lighter settings for the next start."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from finetune.errors import Failure, OutOfMemory
from finetune.files import read_json, write_json
from finetune.model import hardware
from finetune.training.batches import survey
from finetune.training.session import Session

FILE = ".lighter.json"


def left_in(folder: Path) -> dict[str, Any]:
    return read_json(folder / FILE) if (folder / FILE).is_file() else {}


def next_time(session: Session, when: Callable[[], str]) -> AbstractContextManager[None]:
    return hardware.out_of_memory_as(lambda: _out_of_memory(session, when()))


def _out_of_memory(session: Session, when: str) -> Failure:
    whole = survey(session.job.data.train, session.job.plan, session.layout)
    what = f"memory ran out {when}, with micro-batches of up to {session.max_batch_tokens:,} tokens"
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
    write_json(session.folder / FILE, {"budget": budget, "checkpointing": checkpointing})
    return OutOfMemory(what, f"the next start carries on from the last checkpoint, with {change}")
