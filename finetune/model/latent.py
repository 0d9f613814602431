"""The latent objective: a small head on a frozen model maps each last hidden state to the next token's embedding.

The head is kept as an adapter is, beside a config that names its base. On the model it is `own_objective`, which
the forward uses in place of the model's vocabulary.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from finetune.errors import InputError, first_line
from finetune.files import write_json
from finetune.model.forward import OWN_OBJECTIVE, Model
from finetune.model.origin import ADAPTER_CONFIG, Location

WEIGHTS = "model.safetensors"  # under this name, and with the keys that it has in the model, the Trainer resumes it


class LatentHead(nn.Module):
    def __init__(self, embeddings: nn.Module, size: int, mse_weight: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, size), nn.GELU(), nn.Linear(size, size))
        self.norm = nn.LayerNorm(size)
        self.embed, self.mse_weight = embeddings.forward, mse_weight  # as a submodule, it would be saved with the head

    def predict(self, hidden_ND: Tensor) -> Tensor:
        return self.norm(hidden_ND + self.layers(hidden_ND))

    def forward(self, hidden_ND: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of the losses, to differentiate, and the loss of each target."""
        predicted, wanted = self.predict(hidden_ND.float()).float(), self.embed(targets_N).detach().float()
        losses = 1 - F.cosine_similarity(predicted, wanted) + self.mse_weight * (predicted - wanted).square().mean(1)
        return losses.sum(), losses.detach()


def add_head(model: Model, config: dict[str, Any], base: Location, saved: Location | None) -> Model:
    """A new head or a saved one. From here on, `save_pretrained` writes the head alone."""
    embeddings = model.get_input_embeddings()
    size = embeddings.weight.shape[1]
    head = LatentHead(embeddings, size, config["mse_weight"])
    holder = nn.ModuleDict({OWN_OBJECTIVE: head})
    if saved:
        try:
            holder.load_state_dict(load_file(saved.file(WEIGHTS) or Path(saved.name, WEIGHTS)))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise InputError(
                f"the latent head in {saved.name} cannot be loaded: {first_line(error)}",
                f"check that its files are whole, and that its {ADAPTER_CONFIG} names the right base model",
            ) from None
    config = config | {"hidden_size": size, "base_model_name_or_path": base.name, "revision": base.revision}

    def save_pretrained(folder: str, **_: Any) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        save_file(holder.state_dict(), Path(folder, WEIGHTS), {"format": "pt"})
        write_json(Path(folder, ADAPTER_CONFIG), config)

    model.requires_grad_(False).eval()
    model.train = lambda mode=True: model  # a frozen model has no dropout
    if getattr(text := model.config.get_text_config(), "output_router_logits", False):
        text.output_router_logits = False  # and no experts to balance
    model.add_module(OWN_OBJECTIVE, head.to(model.device, torch.float32))
    model.save_pretrained = save_pretrained
    return model
