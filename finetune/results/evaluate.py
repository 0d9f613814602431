"""`finetune eval`: the figures of one model on one set of examples, and of each example."""

import json
import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from finetune import terminal
from finetune.data.encoded import EncodedSet
from finetune.errors import Failure, InputError
from finetune.files import write_atomically, write_json
from finetune.model.saved import open_model
from finetune.options import EvalOptions
from finetune.previews.jsonl import json_line
from finetune.results import metrics, scoring
from finetune.results.answers import Limits
from finetune.results.compare import SCORES
from finetune.results.scoring import Examples
from finetune.results.target import Target, explaining_memory, find_target


def evaluate(options: EvalOptions) -> dict[str, Any]:
    with (
        redirect_stdout(sys.stderr) if options.json else nullcontext(),
        explaining_memory("use a smaller --max-batch-tokens, or --device cpu"),
    ):
        figures = _evaluate(options)
    if options.json:
        terminal.say(json.dumps(figures, indent=2))
    else:
        _show(figures)
    return figures


def _evaluate(options: EvalOptions) -> dict[str, Any]:
    metric = metrics.choose_metric(options.metric, options.pattern)
    target = find_target(options)
    if metric:
        target.require_text("--metric")
    examples = scoring.own_examples(target) if options.valid is None else scoring.read_examples(target, options.valid)
    if not examples:
        raise InputError(f"{options.target} has no validation examples of its own", "name the data with --valid")
    if metric and target.settings.train_on == "all":
        raise InputError(
            "--metric needs prompts to answer, and with --train-on all nothing marks where they end",
            "name the data with --valid, and add --train-on replies",
        )
    data, tokenizer, stops = examples.data, target.tokenizer, examples.format.stop_token_ids
    asked = metrics.questions(data, tokenizer, stops, metric) if metric else []
    output = _output(options, target, examples)

    model, budget = open_model(target.origin, target.device, target.precision), scoring.batch_tokens(target)
    forward = scoring.proven_forward(model, target.precision, examples, budget)
    sums = scoring.loss_sums(forward, data, budget)
    if not np.isfinite(sums).all():
        source = data.part(data.offsets[np.isfinite(sums).argmin()]).source
        raise Failure(f"the loss on {source} is not finite in {forward.precision}", "try --precision fp32")
    figures = {"target": str(options.target), "precision": forward.precision} | _figures(target, examples, sums)
    graded = {}
    if metric:
        limits = Limits(stops, options.max_new_tokens, target.context)
        graded = metrics.answer_and_grade(forward, asked, tokenizer, metric, limits, budget)
        scores = {name: getattr(options, name) for name in ("metric", "pattern", "max_new_tokens")}
        scores |= metrics.summarise(list(graded.values()))
        figures |= scores
        if target.run and options.valid is None and Path(target.origin.given.name) == target.run.final:
            write_json(target.run.folder / SCORES, scores)
    write_atomically(output, example_lines(data, sums, graded))
    return figures | {"output": str(output)}


def _output(options: EvalOptions, target: Target, examples: Examples) -> Path:
    """The default name is that of the work, so a file is only ever replaced by its equal."""
    if options.output:
        path = Path(options.output).expanduser()
        if path.exists():
            raise InputError(f"--output {path} exists, and is never overwritten", "give a new name")
    else:
        work = [target.origin.identity(), target.precision, options.metric, options.pattern, options.max_new_tokens]
        digest = xxhash.xxh3_64(json.dumps(work).encode())
        for part in map(examples.data.part, range(len(examples.data.lengths))):
            digest.update(ascii(part.source).encode() + part.input_ids.tobytes() + part.trained.tobytes())
        path = (target.run.folder if target.run else Path("runs")) / f"eval-{digest.hexdigest()[:8]}.jsonl"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}", "give another --output") from None
    return path


def _figures(target: Target, examples: Examples, sums: np.ndarray) -> dict[str, Any]:
    data, total = examples.data, float(sums.sum())
    tokens = int(data.trained_lengths.sum())
    size = sum(
        len(text.encode())
        for part in map(data.part, range(len(data.lengths)))
        for _, text in metrics.trained_texts(part, target.tokenizer, examples.format.stop_token_ids)
    )
    return {
        "data": examples.name,
        "examples": len(data),
        "rows_left_out": examples.left_out,
        "trained_tokens": tokens,
        "eval_loss": total / tokens,
        "perplexity": math.exp(min(total / tokens, 700)) if target.writes_text else None,
        "bits_per_byte": total / math.log(2) / size if size and target.writes_text else None,
    }


def example_lines(data: EncodedSet, sums: np.ndarray, graded: dict[int, metrics.Graded]) -> Iterator[str]:
    counts = np.add.reduceat(data.trained_lengths, data.offsets[:-1]).tolist()
    for example, (total, tokens) in enumerate(zip(sums.tolist(), counts, strict=True)):
        first = data.part(data.offsets[example])
        record = {"source": first.source, "part": first.part, "trained_tokens": tokens, "loss": total / tokens}
        yield json_line(record | (asdict(graded[example]) if example in graded else {}))


def _show(figures: dict[str, Any]) -> None:
    counts = f"{terminal.plural(figures['examples'], 'example')}, {terminal.plural(figures['trained_tokens'], 'token')}"
    terminal.fact("data", f"{figures['data']}: {counts} scored, in {figures['precision']}")
    bits = f", {figures['bits_per_byte']:.3f} bits per byte" if figures["bits_per_byte"] else ""
    detail = f"perplexity {figures['perplexity']:,.2f}{bits}" if figures["perplexity"] else "of the latent head"
    terminal.fact("eval loss", f"{figures['eval_loss']:.4f} ({detail})")
    if "metric" in figures:
        answers = terminal.plural(figures["answered"], "answer")
        terminal.fact("accuracy", f"{figures['accuracy']:.1%} of {answers}, by --metric {figures['metric']}")
        terminal.fact("stopped", f"{figures['stopped']:.1%} by themselves, within {figures['max_new_tokens']} tokens")
    terminal.fact("examples", figures["output"])
