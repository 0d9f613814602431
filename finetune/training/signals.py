"""Ctrl-C and SIGTERM: at once while there is nothing to save, and after the step while there is."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from finetune import terminal
from finetune.errors import Interrupted


@contextmanager
def handled(handler: Callable[[int, Any], None]) -> Iterator[None]:
    main = threading.current_thread() is threading.main_thread()
    before = {each: signal.signal(each, handler) for each in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def raising() -> AbstractContextManager[None]:
    """SIGTERM unwinds as Ctrl-C does, so that run.json is written and half-made files are removed."""

    def stop(number: int, _: Any) -> None:
        raise Interrupted(number, saved=False)

    return handled(stop)


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields the signals so far. A second SIGTERM changes nothing: a scheduler and a launcher each send one."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if received and number == signal.SIGINT:
            raise Interrupted(number, saved=False)
        received.append(number)
        if len(received) == 1:
            with suppress(RuntimeError):  # the signal came in the middle of a write to the same stream
                terminal.say("Finishing this step and saving. Ctrl-C again leaves at once.")

    with handled(note):
        yield received
