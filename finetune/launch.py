"""The command line starts one process for each visible GPU, with the machinery that torchrun is made of.

torchrun itself would kill them 30 seconds after Ctrl-C, and would put a traceback in place of their exit code.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch.distributed import TCPStore
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, PContext, SignalException, start_processes

from finetune import terminal
from finetune.errors import OutOfMemory
from finetune.settings import Settings
from finetune.training import signals

LOOPBACK = "127.0.0.1"


def processes_wanted(settings: Settings) -> int:
    """`accelerate launch` sets the second variable even for one process."""
    launched = "WORLD_SIZE" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ
    if launched or settings.device not in (None, "auto", "cuda") or sys.platform != "linux":
        return 1
    return max(1, min(torch.cuda.device_count(), settings.batch_size))


def launch(argv: Sequence[str], processes: int) -> int:
    """Returns the command's exit code."""
    logging.getLogger(PContext.__module__).setLevel(logging.CRITICAL)  # the processes say why they end
    # By default torch takes over SIGHUP, and would end a run that was started under nohup.
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM,SIGINT,SIGQUIT" + ",SIGHUP" * (not nohup)
    for restarts in count():
        try:
            codes, received = _run_once(argv, processes, restarts)
        except SignalException as stop:  # the processes were sent SIGTERM on the way out
            return 128 + stop.sigval
        if received or OutOfMemory.exit_code not in codes:
            break
        terminal.say("Starting again.")
    if not codes:
        return 0
    if received:
        return 128 + received[0]
    return 1 if -signal.SIGKILL in codes else min((each for each in codes if each > 0), default=1)


@contextmanager
def meeting_place(processes: int, restarts: int = 0) -> Iterator[dict[int, dict[str, str]]]:
    """Yields, by rank, the environment in which a process finds the others."""
    listener = socket.create_server((LOOPBACK, 0))  # the store's own socket would listen on every interface
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    threads = max(1, len(os.sched_getaffinity(0)) // processes)
    common = {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": threads,
        **os.environ,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": store.port,
        "WORLD_SIZE": processes,
        "LOCAL_WORLD_SIZE": processes,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": restarts,
    }
    yield {
        rank: {name: str(value) for name, value in {**common, "RANK": rank, "LOCAL_RANK": rank}.items()}
        for rank in range(processes)
    }


def _run_once(argv: Sequence[str], processes: int, restarts: int) -> tuple[list[int], list[int]]:
    """The exit codes of the processes that failed, and the signals that were passed on to them."""
    # -P keeps the user's folder off the import path, where a finetune.py or random.py of theirs would win.
    safe_path = [] if Path(__file__).parent.parent == Path.cwd() else ["-P"]
    arguments = dict.fromkeys(range(processes), (*safe_path, "-m", "finetune", *argv))
    received: list[int] = []

    def pass_on(number: int, _: Any) -> None:
        received.append(number)
        for pid in context.pids().values():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    with tempfile.TemporaryDirectory() as logs, meeting_place(processes, restarts) as envs:
        context = start_processes("finetune", sys.executable, arguments, envs, DefaultLogsSpecs(logs))
        try:
            with signals.handled(pass_on):
                result = context.wait(period=0.1)
        finally:
            context.close()
    assert result
    return [each.exitcode for each in result.failures.values()], received
