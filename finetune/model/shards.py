"""A model whose weights are spread over the processes by FSDP2, and gathered a block at a time as it runs.

Every process must then run every forward and backward pass, in the same order. Weights are gathered in the precision
that they are kept in, so the arithmetic is that of one process. On a whole model, these functions change nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from finetune.model.compile import blocks
from finetune.model.hardware import is_out_of_memory

T = TypeVar("T")


def shard(model: Any, mesh: Any) -> None:
    """From the host's memory onto this process's device. What lies outside the blocks is gathered for a whole pass."""
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    for each in [*reversed(blocks(model)), model]:
        fully_shard(each, mesh=mesh, reshard_after_forward=True)
    model.in_a_pass = lambda action: action()
    register_fsdp_forward_method(model, "in_a_pass")
    model.save_pretrained = partial(_save_tied_weights_once, model, model.save_pretrained)


def expect_unlike_inputs(model: Any) -> None:
    """An expert may get tokens in one process and none in another. From here on, no gradient is None."""
    if is_sharded(model):
        model.set_reduce_scatter_unused_params(True)


def _save_tied_weights_once(model: Any, save: Any, folder: str, state_dict: dict[str, Tensor], **options: Any) -> None:
    """Gathering gives each of their names a copy, and Transformers knows them by their memory."""
    first: dict[Tensor, str] = {}
    for name, each in model.named_parameters(remove_duplicate=False):
        if first.setdefault(each, name) != name:
            state_dict[name] = state_dict[first[each]]
    save(folder, state_dict=state_dict, **options)


def is_sharded(model: nn.Module) -> bool:
    return "in_a_pass" in vars(model)


def gathered(model: Any, action: Callable[[], T]) -> T:
    """Run what uses the model other than by calling it. Within a call, its outer weights are gathered already."""
    resting = is_sharded(model) and hasattr(next(model.get_input_embeddings().parameters()), "to_local")
    return model.in_a_pass(action) if resting else action()


@contextmanager
def on_trial(model: Any) -> Iterator[None]:
    """For a probe's pass, which may fail alike in every process.

    Transformers checkpoints only in training, and mixed precision would keep a 16-bit copy of each gathered weight.
    """
    if not is_sharded(model):
        yield
        return
    layers: list[Any] = blocks(model)
    for each in layers:
        each.forward = partial(checkpoint, each.forward, use_reentrant=False)
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):  # that may befall one process alone, which must then end
            model.reset_iter_state()
            for each in [model, *layers]:  # a backward pass leaves what it had reached on the gathered weights
                each.unshard()
                each.zero_grad()
                each.reshard()
        raise
    finally:
        for each in layers:
            del each.forward


@contextmanager
def whole_layer(model: Any, layer: nn.Module) -> Iterator[None]:
    """To call one layer by itself."""
    with ExitStack() as stack:
        holders: list[Any] = [model, *blocks(model)] if is_sharded(model) else []
        for each in holders:
            if layer in each.modules():
                each.unshard()
                stack.callback(each.reshard)
        yield


def agreed(model: nn.Module, value: T) -> T:
    """The first process's. Rounding could tip a decision two ways, and the processes would fall out of step."""
    values = [value]
    if is_sharded(model):
        dist.broadcast_object_list(values, device=torch.device("cpu"))
    return values[0]


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def whole_state(model: nn.Module) -> dict[str, Any] | None:
    """For `save_pretrained`, in the first process."""
    if not is_sharded(model):
        return None
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))


@torch.no_grad()
def discard(model: nn.Module) -> None:
    """Free the weights, whoever still holds the model."""
    for each in model.parameters():
        each.grad = None
        if is_sharded(model):
            local(each).untyped_storage().resize_(0)
        else:
            each.data = each.new_empty(0)
