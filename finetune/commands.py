"""The commands. The heavy libraries are imported only when one runs."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ParamSpec, TypeVar

from finetune.config import validated
from finetune.errors import InputError, suggestion
from finetune.options import CompareOptions, EvalOptions, ExportOptions, GenerateOptions
from finetune.quiet import quiet_libraries
from finetune.results.record import Run
from finetune.settings import Settings

P = ParamSpec("P")
Options = TypeVar("Options")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Command:
    options: Any  # a dataclass of `setting`s; those that are not keyword-only are positional on the command line
    function: Callable[..., Any]


COMMANDS: dict[str, Command] = {}


def command(options: Callable[P, Options]) -> Callable[[Callable[[Options], Result]], Callable[P, Result]]:
    """Make a function of a dataclass into one of its fields, for Python callers and the command line alike."""

    def decorate(function: Callable[[Options], Result]) -> Callable[P, Result]:
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            known = [each.name for each in fields(options)]  # type: ignore[arg-type]
            for name in kwargs.keys() - known:
                raise InputError(f"no setting is called {name}", suggestion(name, known) or "leave it out")
            checked = validated(options(*args, **kwargs))
            if (device := getattr(checked, "device", None) or "").startswith("cuda:"):
                from finetune.model.hardware import show_only_gpu

                show_only_gpu(device)  # before the other libraries are imported
            with quiet_libraries():
                return function(checked)

        call.__name__, call.__qualname__, call.__doc__ = function.__name__, function.__name__, function.__doc__
        call.__signature__ = inspect.signature(options).replace(  # type: ignore[attr-defined]
            return_annotation=inspect.signature(function).return_annotation
        )
        COMMANDS[function.__name__] = Command(options, call)
        return call

    return decorate


@command(Settings)
def preview(settings: Settings) -> Run:
    """Prepare and check the data, and show what would be trained. Needs no weights."""
    from finetune import pipeline

    return pipeline.preview(settings)


@command(Settings)
def run(settings: Settings) -> Run:
    """Preview, rehearse, train, evaluate and save. The same command resumes an unfinished run."""
    from finetune import pipeline

    return pipeline.run(settings)


@command(EvalOptions)
def eval(options: EvalOptions) -> dict[str, Any]:
    """Score a run or any model: loss, perplexity, bits per byte and, with --metric, its answers."""
    from finetune.results import evaluate

    return evaluate.evaluate(options)


@command(GenerateOptions)
def generate(options: GenerateOptions) -> str:
    """Answer a prompt in the format that the model was trained in. Interactive without one."""
    from finetune.results import generate

    return generate.generate(options)


@command(ExportOptions)
def export(options: ExportOptions) -> dict[str, Any]:
    """Write a plain Transformers model, with any adapter merged in, and check it by loading it back."""
    from finetune.results import export

    return export.export(options)


@command(CompareOptions)
def compare(options: CompareOptions) -> list[dict[str, Any]]:
    """Put runs side by side: the settings that differ, and what came of them."""
    from finetune.results import compare

    return compare.compare(options)
