"""Fine-tune a language model on your own files. Each command is a function that takes its flags as keywords."""

from finetune.commands import compare, eval, export, generate, preview, run
from finetune.errors import Failure, InputError
from finetune.results.record import Run

__all__ = ["Failure", "InputError", "Run", "compare", "eval", "export", "generate", "preview", "run"]
