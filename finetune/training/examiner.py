"""The part of each evaluation that the Trainer does not do: answers, their scores, and each token's loss."""

import textwrap
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from transformers import TrainerCallback, TrainerControl, TrainerState

from finetune import terminal
from finetune.results.evaluation import Evaluation
from finetune.training import ranks
from finetune.training.session import Session


class Examiner(TrainerCallback):
    """Comes before the callbacks that show a log or seal a checkpoint. Greedy answers draw no random numbers."""

    def __init__(self, session: Session, writer: SummaryWriter | None) -> None:
        self.session, self.exam, self.writer = session, session.exam, writer
        self.seen: list[Tensor] = []  # the losses of this process's validation micro-batches
        self.unsaved: Evaluation | None = None

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any) -> None:
        if "eval_loss" not in logs:
            return
        session, began = self.session, time.perf_counter()
        answers = self.exam.answer(session.forward, session.max_batch_tokens)
        figures = {f"eval_{name}": value for name, value in self.exam.scores(answers).items()}
        figures["eval_runtime"] = logs["eval_runtime"] + time.perf_counter() - began
        logs |= figures
        state.log_history[-1] |= figures
        self.unsaved = Evaluation(self._losses(), self.exam.shown(answers))
        if self.writer:
            for number, sample in enumerate(self.unsaved.samples, 1):
                self.writer.add_text(f"samples/{number}", _markdown(sample), state.global_step)
        if not state.global_step:
            self.on_save(args, state, control)

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self.unsaved and ranks.is_main():
            self.unsaved.save(self.session.folder, state.global_step)
        self.unsaved = None

    def _losses(self) -> np.ndarray:
        """Back from the order in which the examples were dealt out."""
        valid = self.session.job.data.valid
        mine = torch.cat(self.seen).float().cpu().numpy() if self.seen else np.empty(0, np.float32)
        self.seen.clear()
        dealt = np.concatenate(self.session.layout.cut(valid, np.arange(len(valid.lengths))))
        parts = np.split(np.concatenate(ranks.gather(mine)), np.cumsum(valid.trained_lengths[dealt])[:-1])
        return np.concatenate([parts[each] for each in np.argsort(dealt)])


def _markdown(sample: dict[str, Any]) -> str:
    """TensorBoard renders Markdown, in which indented text stays text."""
    return "\n\n".join(
        f"**{key}**\n\n" + textwrap.indent(terminal.printable(sample[key]), "    ")
        for key in ("source", "prompt", "answer", "reference")
    )
