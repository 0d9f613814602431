"""Micro-batches and optimizer steps that change no weight, to find out what fits in memory."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from finetune import terminal
from finetune.data.encoded import Encoded
from finetune.errors import InputError, first_line
from finetune.model import hardware, shards
from finetune.training import ranks
from finetune.training.batches import Survey, survey
from finetune.training.session import Session

# The rest is for fragmentation, and for what a step allocates between two looks.
USABLE_SHARE = 0.9
SECONDS_BETWEEN_LOOKS = 0.005
# Over a run's many shapes glibc's heap fragments, and grows by about this much beyond the rehearsal's peak.
HEAP_GROWTH = 1.12


def own_capacity(device: torch.device) -> int:
    """The processes on a node share its free memory, unless each has a GPU."""
    capacity, used = hardware.memory_capacity(device), hardware.memory_in_use(device)
    return capacity if device.type == "cuda" else used + (capacity - used) // ranks.on_this_node()


def trainable_bytes(session: Session) -> int:
    return sum(each.nbytes for each in session.model.parameters() if each.requires_grad)


class Stage:
    def __init__(self, session: Session) -> None:
        self.session, self.model, self.device = session, session.model, session.device
        self.data = session.job.data
        hardware.release_memory(self.device)
        # DDP will hold a second copy of the gradients.
        self.buckets = trainable_bytes(session) if ranks.count() > 1 and not session.sharded else 0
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
        if self.device.type != "cpu":  # there, step 1 would only fault the same pages in again
            hardware.release_memory(self.device)

    def fit(self) -> Survey:
        """Halve the budget until the worst micro-batch fits; only then give up speed for checkpointing."""
        session, job = self.session, self.session.job
        wanted = session.max_batch_tokens
        while True:
            whole = survey(self.data.train, job.plan, session.layout)
            with ranks.together(in_step=session.sharded):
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
                self.backward(self.session.witnesses)
                self.step()
                # The first micro-batch of a step makes the gradients; the later ones run on top of them.
                self.model.zero_grad(set_to_none=whole.accumulation == 1)
                for parts in whole.worst:
                    self.backward([*map(train.part, parts)])
                if valid.lengths.max() > max(train.lengths[parts].max() for parts in whole.worst):
                    self.session.forward.losses([valid.part(int(valid.lengths.argmax()))])
            if self.peak.read() <= self.limit:
                return True
        except (RuntimeError, MemoryError) as error:
            # The processes of a sharded model cannot leave a pass and try again: all must start anew.
            if self.session.sharded or not hardware.is_out_of_memory(error):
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

    def backward(self, parts: Sequence[Encoded]) -> None:
        self.model.train()
        total, losses = self.session.forward(self.session.layout.collate(parts))
        (total / len(losses)).backward()
        self.peak.read()

    def step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for each in self.model.parameters():
            if each.grad is not None:
                shards.local(each.grad).nan_to_num_(0.0, 0.0, 0.0)  # a rate of 0 times an overflow is not 0
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        self.optimizer.step()
        self.peak.read()
