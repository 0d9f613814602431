"""The device, the precision that suits it, and its memory."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from finetune import allocator, terminal
from finetune.errors import Failure, InputError
from finetune.settings import Settings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
VISIBLE = "CUDA_VISIBLE_DEVICES"
CGROUP = Path("/sys/fs/cgroup")
# In versions 2 and 1: the file with the limit, and the kinds of memory in use that are not just cache.
CGROUP_LIMITS = {"memory.max": ("anon", "shmem"), "memory/memory.limit_in_bytes": ("total_rss", "total_shmem")}

_shown_gpu: int | None = None


def choose_device(name: str | None) -> torch.device:
    if name and name.startswith("cuda:"):
        show_only_gpu(name)
        name = "cuda"
    problems = {"cuda": _cuda_problem, "mps": _mps_problem, "cpu": lambda: None}
    if name and name != "auto":
        if problem := problems[name]():
            raise InputError(f"--device {name} cannot be used: {problem}", "mend that, or leave --device out")
        return torch.device(name)
    found = next(each for each, problem in problems.items() if not problem())
    if found == "cpu" and shutil.which("nvidia-smi"):
        terminal.complain(
            "warning",
            f"this machine has an NVIDIA driver, but the CPU is used: {_cuda_problem()}\n"
            "  fix: install the torch build for your driver (https://pytorch.org/get-started), or pass --device cpu",
        )
    return torch.device(found)


def show_only_gpu(name: str) -> None:
    """The Trainer always takes the first visible GPU.

    The driver reads the variable once, at the first `torch.cuda.is_available()`, and importing a library can call that.
    """
    global _shown_gpu
    index, visible = int(name.removeprefix("cuda:")), os.environ.get(VISIBLE)
    if index == _shown_gpu:
        return
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError(f"--device {name} would put every process on one GPU", "use --device cuda")
    late = InputError(
        f"--device {name} comes too late: this process has already chosen its GPUs",
        f"start Python again with {VISIBLE}={index}, and leave --device out",
    )
    if _shown_gpu is not None or index and torch.cuda.is_initialized():
        raise late
    os.environ[VISIBLE] = str(index) if visible is None else "".join(visible.split(",")[index : index + 1])
    # `device_count` reads the variable anew, while the driver's own count is of the GPUs that are really used.
    if index and torch.backends.cuda.is_built() and torch._C._cuda_getDeviceCount() > min(1, torch.cuda.device_count()):
        del os.environ[VISIBLE]
        os.environ.update({} if visible is None else {VISIBLE: visible})
        raise late
    _shown_gpu = index


def _cuda_problem() -> str | None:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no GPU: none is visible, or the driver is too old for it"
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def _mps_problem() -> str | None:
    return None if torch.backends.mps.is_available() else "torch finds no Apple GPU"


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "Apple GPU" if device.type == "mps" else f"CPU, {terminal.plural(torch.get_num_threads(), 'thread')}"


def choose_precision(settings: Settings, device: torch.device) -> str:
    """16 bits only where the hardware has them natively; emulated, they are slower than fp32."""
    if settings.precision == "fp16" and device.type == "cpu":
        raise InputError("--precision fp16 needs loss scaling, which a CPU run does not have", "use bf16 or fp32")
    if settings.precision != "auto":
        return settings.precision
    if settings.plain:
        return "fp32"
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        return "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"


def working_dtype(tensor: torch.Tensor) -> torch.dtype:
    """What a product with this tensor is computed in."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def release_memory(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()
    else:
        allocator.release_freed_memory()


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def memory_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return torch.mps.driver_allocated_memory() if device.type == "mps" else psutil.Process().memory_info().rss


def memory_capacity(device: torch.device) -> int:
    """The most that `memory_in_use` can reach without paging or failing."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    capacity = memory_in_use(device) + free_host_memory()
    return min(capacity, torch.mps.recommended_max_memory()) if device.type == "mps" else capacity


def free_host_memory() -> int:
    """psutil reports the machine's, even in a container that may use less of it."""
    free = psutil.virtual_memory().available
    for name, unreclaimable in CGROUP_LIMITS.items():
        if (path := CGROUP / name).is_file() and (limit := path.read_text().strip()).isdigit():
            stat = path.with_name("memory.stat")  # a sandbox may leave it out
            stats = dict(line.split() for line in stat.read_text().splitlines()) if stat.is_file() else {}
            free = min(free, int(limit) - sum(int(stats.get(each, 0)) for each in unreclaimable))
    return free


class PeakMemory:
    """The most memory in use since this was made. Off CUDA it is sampled, at each call of `read`."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.peak = device, 0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def read(self) -> int:
        on_cuda = self.device.type == "cuda"
        self.peak = max(self.peak, torch.cuda.max_memory_allocated() if on_cuda else memory_in_use(self.device))
        return self.peak


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in str(error) for each in phrases)


@contextmanager
def out_of_memory_as(failure: Callable[[], Failure]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise failure() from None
