"""Keep the libraries' own logs, warnings and bars off the terminal."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from finetune import terminal

LOGGERS = ("transformers", "datasets", "huggingface_hub", "accelerate", "peft", "bitsandbytes", "torch")


@contextmanager
def quiet_libraries() -> Iterator[None]:
    import datasets
    import huggingface_hub.utils as hub
    import transformers.utils.logging as transformers

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for logger in map(logging.getLogger, LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if not datasets.are_progress_bars_disabled():
            stack.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        if transformers.is_progress_bar_enabled():
            stack.callback(transformers.enable_progress_bar)
            transformers.disable_progress_bar()
            if terminal.console.is_terminal:
                hub.enable_progress_bars()  # a download of many gigabytes should not look like a hang
        yield
