"""The processes of one run, and how they agree. In a single process, all of this comes to nothing.

They talk over a gloo group of their own, so that agreeing never waits for a GPU and never times out while the
first process prepares, seals or verifies.
"""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from finetune import terminal
from finetune.errors import Failure, InputError, PeerLost, first_line
from finetune.model import hardware
from finetune.settings import Settings

T = TypeVar("T")

PATIENCE = timedelta(days=7)  # a process that dies closes its sockets, and that ends the wait at once
LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe", "remote process exited")

_group: Any = None
_timeout = timedelta(0)  # of the group that training uses


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def is_main() -> bool:
    return count() == 1 or int(os.environ.get("RANK", "0")) == 0


def on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def place_on_this_node() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def restarted() -> bool:
    """Whether the launcher has started these processes again after a failure."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")) > 0


def gather(value: T) -> list[T]:
    """Every process's value, by rank."""
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value, group=_group)
    return values


@contextmanager
def together(in_step: bool = False) -> Iterator[None]:
    """If the block fails in any process, it fails in all. It may talk to the others only `in_step`.

    In step, all meet one of our own Failures at the same point. Anything else must end its process at once, as the
    others are waiting for it inside the block.
    """
    if count() == 1 or in_step:
        try:
            yield
        except Failure as error:
            raise shared(error) from None
        return
    mine = None
    try:
        yield
    except Exception as error:
        mine = error
    told = mine if mine is None or isinstance(mine, Failure) else PeerLost(first_line(mine))
    if first := next(filter(None, gather(told)), None):
        raise mine if mine and not isinstance(mine, Failure) else shared(first)


def on_main(action: Callable[..., T], *arguments: Any) -> T:
    """The first process does it, and all get its result or its failure."""
    with together():
        result: Any = action(*arguments) if is_main() else None
    return gather(result)[0]


def shared(error: BaseException) -> BaseException:
    """Mark an ending that all processes raise at the same point, so that only the first one reports it."""
    vars(error)["shared"] = True
    return error


def reports(error: BaseException) -> bool:
    """Whether it falls to this process to show and record this ending."""
    own = isinstance(error, Exception) and not isinstance(error, PeerLost) and "shared" not in vars(error)
    return is_main() or own


@contextmanager
def lost_peers_explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if count() > 1 and any(each in str(error) for each in LOST_PEER):
            raise PeerLost("its connection closed") from None
        raise


@contextmanager
def joined(settings: Settings) -> Iterator[None]:
    if count() == 1:
        yield
        return
    terminal.console.quiet = terminal.errors.quiet = not is_main()
    try:
        with lost_peers_explained():
            _connect(settings)
            with together():
                _refuse_what_cannot_be_shared(settings)
            yield
            gather(None)
    except BaseException as error:
        terminal.errors.quiet = not reports(error)
        if "shared" in vars(error):
            # A launcher ends the rest when one fails, and the first may still be writing run.json.
            with suppress(RuntimeError):
                gather(None)
        else:
            atexit.unregister(_disconnect)  # NCCL would wait there for the others, who wait for this one
        raise


def _connect(settings: Settings) -> None:
    global _group, _timeout
    if _group:
        return
    on_gpus = settings.device != "cpu" and torch.cuda.is_available()
    if on_gpus:
        torch.cuda.set_device(place_on_this_node() % torch.cuda.device_count())
    _timeout = timedelta(seconds=settings.set.get("ddp_timeout", 1800))
    if not dist.is_initialized():
        try:
            dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=_timeout)
        except ValueError as error:
            raise InputError(
                f"WORLD_SIZE is {count()}, but the processes cannot meet: {first_line(error)}",
                "start them with torchrun or accelerate launch, or unset WORLD_SIZE",
            ) from None
        atexit.register(_disconnect)
    _group = dist.new_group(backend="gloo", timeout=PATIENCE)


def allow_for(seconds: float) -> None:
    """Let training's collectives wait so much longer."""
    assert dist.group.WORLD
    dist.group.WORLD.set_timeout(_timeout + timedelta(seconds=seconds))


def _disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _refuse_what_cannot_be_shared(settings: Settings) -> None:
    if settings.device not in (None, "auto", "cpu", "cuda"):
        raise InputError(
            f"--device {settings.device} is one device, and {count()} processes were started",
            "choose the GPUs with CUDA_VISIBLE_DEVICES, or start one process",
        )
    for name in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
            raise InputError(
                f"Accelerate is configured for {name}, and finetune would follow none of that config",
                "use `accelerate launch --multi_gpu`, or torchrun; --shard true shards the model with FSDP2",
            )


def choose_device(settings: Settings) -> torch.device:
    """This process's own."""
    if count() == 1:
        return hardware.choose_device(settings.device)
    with together():
        device = hardware.choose_device(settings.device if torch.cuda.is_available() else settings.device or "cpu")
    if len(kinds := set(gather(device.type))) > 1:
        problem = f"the processes have different kinds of device: {', '.join(sorted(kinds))}"
        raise shared(InputError(problem, "run --device cuda on each node, to see why its GPUs cannot be used"))
    return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device
