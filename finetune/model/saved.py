"""A model or an adapter as it was saved, to evaluate or to generate with."""

import torch

from finetune.model import adapters
from finetune.model.forward import Model
from finetune.model.load import load_base
from finetune.model.method import saved_method
from finetune.model.origin import Origin


def open_model(origin: Origin, device: torch.device, precision: str) -> Model:
    method = saved_method(origin)
    model = load_base(origin, device, method.base_dtype(precision), method.four_bit)
    return (adapters.load_adapter(model, origin.adapter, trainable=False) if origin.adapter else model).eval()
