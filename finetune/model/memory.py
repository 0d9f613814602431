"""The least memory that a job can need, from the model's config alone."""

from dataclasses import dataclass

from torch import nn
from transformers.pytorch_utils import Conv1D

from finetune import terminal
from finetune.errors import InputError
from finetune.model.forward import Model
from finetune.model.load import freeze_towers
from finetune.model.method import Method

NF4_BYTES = 0.516  # four bits, and the blocks' scales


@dataclass(frozen=True)
class Weights:
    """Counts of parameters."""

    total: int
    text: int  # all but the towers of a multimodal model
    linear: int  # those that 4-bit loading shrinks
    embeddings: int  # 8-bit AdamW keeps their state in 32 bits

    @classmethod
    def of(cls, skeleton: Model) -> "Weights":
        freeze_towers(skeleton)
        modules = [each for each in skeleton.modules() if each is not skeleton.get_output_embeddings()]
        return cls(
            sum(each.numel() for each in skeleton.parameters()),
            sum(each.numel() for each in skeleton.parameters() if each.requires_grad),
            sum(each.weight.numel() for each in modules if isinstance(each, nn.Linear | Conv1D)),
            sum(each.weight.numel() for each in modules if isinstance(each, nn.Embedding)),
        )

    def floor(self, method: Method, precision: str, optim: str) -> int:
        """Weights, gradients and optimizer state. Activations, and an adapter's own weights, come on top."""
        if method.adapter is not None:
            width = method.base_dtype(precision).itemsize
            shrunk = self.linear if method.four_bit else 0
            return round((self.total - shrunk) * width + shrunk * NF4_BYTES)
        state = 0
        if "adamw" in optim:
            state = 2 * self.text + 6 * self.embeddings if optim.endswith("8bit") else 8 * self.text
        return 4 * self.total + 4 * self.text + (0 if "paged" in optim or "4bit" in optim else state)

    def what_would_fit(self, method: Method, precision: str, capacity: float) -> str:
        lighter = {} if method.four_bit or not method.writes_text else {"qlora": Method({}, four_bit=True)}
        lighter = lighter if method.adapter is not None else {"lora": Method({}), **lighter}
        for name, each in lighter.items():
            if (floor := self.floor(each, precision, "")) <= capacity:
                return f"--method {name} needs {terminal.size(floor)}, plus activations"
        return "use a smaller model, or more memory: a larger device, or more GPUs to shard it over"

    def require_room(self, method: Method, precision: str, optim: str, capacity: int, device: str, shares: int) -> None:
        if (floor := self.floor(method, precision, optim) // shares) > capacity:
            each = f" in each of {shares} processes" * (shares > 1)
            raise InputError(
                f"training this model ({method.name}) needs at least {terminal.size(floor)}{each}, "
                f"and {terminal.size(capacity)} is free ({device})",
                self.what_would_fit(method, precision, capacity * shares),
            )
