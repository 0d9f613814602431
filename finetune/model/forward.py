"""The one forward, for training, evaluation and the probes. It runs the model's own layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from finetune.data.collate import Batch, Layout
from finetune.data.encoded import IGNORED, Encoded
from finetune.model import attention, norms, shards
from finetune.model.compile import blocks, when_training
from finetune.model.hardware import DTYPES
from finetune.model.lora import fused_forward, plain_lora_layers
from finetune.model.norms import Norm

Model: TypeAlias = Any  # a Transformers model, or a PEFT model around one

# From the hidden states at the trained positions and their targets: the summed loss, and each target's.
Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
# A model with a submodule of this name is trained on that Objective, on the plain path and on every other.
OWN_OBJECTIVE = "own_objective"


@dataclass(frozen=True)
class Forward:
    """With no kernel, rows are padded and the attention is the model's; with no objective, so is the loss."""

    model: Model
    precision: str = "fp32"
    kernel: attention.Kernel | None = None
    objective: Objective | None = None
    share: bool = False  # common prefixes; it takes a kernel and an objective
    fuse_lora: bool = False
    compiled: bool = False
    norms: Mapping[nn.Module, Norm] = field(default_factory=dict)

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The summed loss to train on, with any auxiliary term, and each target's loss without it."""
        return shards.gathered(self.model, lambda: self._run(batch))

    def _run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        norms.put_in(self.norms)
        device = self.model.device
        input_ids, positions, targets = (batch[key].to(device) for key in ("input_ids", "target_positions", "labels"))
        inputs = {"input_ids": input_ids, "use_cache": False}
        width = input_ids.shape[1]
        if self.kernel:
            inputs["position_ids"] = batch["position_ids"].to(device)
            inputs["segments"] = attention.Segments(batch["segments"], width, self.kernel, device)
        # In a flat row the mask only keeps the padding out of a mixture of experts' balancing loss.
        filled = torch.from_numpy(batch["segments"][:, 1].reshape(len(input_ids), -1).sum(axis=1, keepdims=True))
        inputs["attention_mask"] = (torch.arange(width) < filled).long().to(device)
        with self.autocast():
            if (objective := getattr(self.model, OWN_OBJECTIVE, self.objective)) is None:
                return self._own_loss(inputs, positions, targets)
            outputs, hidden = self._up_to_the_head(inputs)
            total, losses = objective(_at(hidden, positions, width), targets)
        return total + len(targets) * self._balancing_loss(outputs), losses

    def layout(self, max_tokens: int = 0) -> Layout:
        # LongRoPE gives a whole batch other frequencies once one of its sequences is beyond the original context.
        rope = getattr(self.model.config.get_text_config(), "rope_parameters", None) or {}
        boundary = rope.get("original_max_position_embeddings", 0) if rope.get("rope_type") == "longrope" else 0
        return Layout(self.kernel is not None, max_tokens, self.share, boundary)

    def losses(self, parts: Sequence[Encoded]) -> Tensor:
        """Each target's loss in one micro-batch, without dropout or gradients."""
        self.model.eval()
        with torch.no_grad(), self.active():
            return self(self.layout().collate(parts))[1]

    def autocast(self) -> torch.autocast:
        mixed = self.precision != "fp32"
        # The cache would hold a copy of each block's gathered weights.
        cached = not shards.is_sharded(self.model)
        return torch.autocast(self.model.device.type, DTYPES[self.precision] if mixed else None, mixed, cached)

    def own(self, **inputs: Any) -> Any:
        return shards.gathered(self.model, lambda: type(self.model).forward(self.model, **inputs))

    def _own_loss(self, inputs: dict[str, Any], positions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        input_ids = inputs["input_ids"]
        if torch.is_grad_enabled():
            labels = torch.full_like(input_ids, IGNORED)
            labels.view(-1)[positions + 1] = targets
            inputs = {**inputs, "labels": labels}
        outputs = self.own(**inputs)
        with torch.no_grad():
            chunks = zip(positions.split(256), targets.split(256), strict=True)
            logits = outputs.logits[:, -input_ids.shape[1] :].flatten(0, 1)
            losses = torch.cat([F.cross_entropy(logits[at].float(), ids, reduction="none") for at, ids in chunks])
        # The model's mean times the count, since some heads never pass a count on to their loss.
        return (outputs.loss * len(targets) if "labels" in inputs else losses.sum()), losses

    def _up_to_the_head(self, inputs: dict[str, Any]) -> tuple[Any, Tensor]:
        """Take what the model hands to its head, and let the head have a single position of it."""
        taken = []

        def take(_: Any, args: tuple[Tensor]) -> Tensor:
            taken.append(args[0])
            # With the row's strides, torch would make a batched product of it, and transpose the whole head for that.
            return args[0][:1, :1].detach().clone(memory_format=torch.contiguous_format)

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            outputs = self.own(**inputs)
        (hidden,) = taken
        return outputs, hidden

    def _balancing_loss(self, outputs: Any) -> Tensor | float:
        loss = getattr(outputs, "aux_loss", None)
        if loss is None:
            return 0.0
        config = self.model.config.get_text_config()
        return loss * (config.aux_loss_coef if hasattr(config, "aux_loss_coef") else config.router_aux_loss_coef)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Hold this around a call and its backward pass, which runs attention again under checkpointing."""
        with ExitStack() as stack:
            if self.kernel:
                loaded_attention(self.model)
                stack.enter_context(attention.using_attention(self.model, attention.NAME))
            stack.callback(norms.take_out, self.norms)
            stand_ins: dict[nn.Module, Any] = {}
            if self.fuse_lora:
                stand_ins |= {each: partial(fused_forward, each) for each in plain_lora_layers(self.model)}
            if self.compiled:
                stand_ins |= {each: when_training(each.forward) for each in blocks(self.model)}
            for module, forward in stand_ins.items():
                if "forward" not in vars(module):
                    module.forward = forward
                    stack.callback(delattr, module, "forward")
            yield


def loaded_attention(model: Model) -> str:
    """The name of the model's own attention function. The first call notes it, before ours takes its place."""
    return model.__dict__.setdefault("loaded_attention", model.config.get_text_config()._attn_implementation)


def base_of(model: Model) -> Model:
    """The Transformers model, without any PEFT model around it."""
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _at(hidden_RTD: Tensor, positions_N: Tensor, width: int) -> Tensor:
    # Prompt tuning puts its virtual tokens before the row.
    return hidden_RTD[:, -width:].flatten(0, 1).index_select(0, positions_N)
