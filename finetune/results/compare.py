"""`finetune compare`: runs side by side, from their records alone."""

import json
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from finetune import terminal
from finetune.config import as_plain
from finetune.errors import InputError
from finetune.files import read_json
from finetune.options import CompareOptions
from finetune.results.record import NAME, Run
from finetune.settings import Settings, flag

# The latest accuracy that `finetune eval` measured for final/, on the run's own validation examples.
SCORES = "eval_scores.json"
METRICS = ("base_eval_loss", "eval_loss", "best_step", "tokens_per_second", "seconds", "peak_memory_bytes")
LONGEST_CELL = 40


def compare(options: CompareOptions) -> list[dict[str, Any]]:
    runs = _find(options)
    settings, groups = [_settings(run) for run in runs], [_measure(run) for run in runs]
    names = dict.fromkeys(name for each in settings for name in each)
    differing = [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]
    distinct = list(dict.fromkeys(groups))
    rows = [
        {"run": str(run.folder), "settings": {name: mine.get(name) for name in differing}}
        | _figures(run)
        | {"loss_group": distinct.index(group) + 1}
        for run, mine, group in zip(runs, settings, groups, strict=True)
    ]
    if options.json:
        terminal.say(json.dumps(rows, indent=2))
    else:
        _show(rows)
    return rows


def _find(options: CompareOptions) -> list[Run]:
    named = [options.runs] if isinstance(options.runs, str | os.PathLike) else options.runs
    runs: dict[Path, Run] = {}
    for path in (Path(each).expanduser() for each in named or ["runs"]):
        if own := [each for each in (path, path.parent)[: 1 + (path.name == "final")] if (each / NAME).is_file()]:
            runs[own[0].resolve()] = Run.open(own[0])
            continue
        records = sorted(path.glob(f"*/{NAME}"))
        if not records and not (len(named) > 1 and path.is_file()):  # runs/* takes in the files there too
            raise InputError(f"{path} is not a run, and holds none", "give the folders that `finetune run` wrote")
        for folder in (each.parent for each in records):
            try:
                runs[folder.resolve()] = Run.open(folder)
            except InputError as error:
                terminal.complain("warning", f"{error.message}; it is left out")
    if not runs:
        raise InputError("there is no run to compare", "give the folders that `finetune run` wrote")
    return list(runs.values())


def _settings(run: Run) -> dict[str, Any]:
    """The run's identity, with the values that defaults came to."""
    record = run.record
    values = {flag(each.name): each.default for each in fields(Settings) if each.metadata["kind"] == "result"}
    values = {name: as_plain(value) for name, value in values.items() if isinstance(value, str | int | float)}
    values |= record["identity"]
    values |= {"--method": record["model"]["method"], "--learning-rate": record["plan"]["learning_rate"]}
    return {name.removeprefix("--"): value for name, value in values.items()}


def _measure(run: Run) -> str:
    """Equal for runs whose losses are means over the same tokens."""
    identity, valid = run.record["identity"], run.record["data"]["valid"]
    source = valid["hash"] or [identity["training data"], run.record["plan"]["seed"]]
    shaping = [identity.get(flag(each.name)) for each in fields(Settings) if each.metadata["group"] == "format"]
    counts = [valid[key] for key in ("examples", "tokens", "trained_tokens")]
    # A latent loss is a distance among one model's embeddings.
    latent = run.record["model"]["method"] == "latent" and run.record["model"]
    return json.dumps([source, identity["tokenizer"], shaping, counts, latent], sort_keys=True)


def _figures(run: Run) -> dict[str, Any]:
    scored_later = "accuracy" not in run.metrics and (run.folder / SCORES).is_file()
    scores = read_json(run.folder / SCORES) if scored_later else run.metrics
    return {
        "status": run.status,
        **{name: run.metrics.get(name) for name in METRICS},
        **{name: scores.get(name) for name in ("metric", "accuracy")},
        **{name: run.metrics.get(name) for name in ("test_loss", "test_accuracy")},
        "trainable_parameters": run.record.get("parameters", {}).get("trainable"),
        "model_bytes": sum(each.stat().st_size for each in run.final.rglob("*") if each.is_file()) or None,
    }


def _cells(row: dict[str, Any], grouped: bool) -> dict[str, str]:
    def shown(key: str, form: Any) -> str:
        return "-" if row[key] is None else form(row[key])

    return {
        **{name: _short(value) for name, value in row["settings"].items()},
        "eval loss": shown("eval_loss", lambda loss: f"{loss:.4f}" + f" [{row['loss_group']}]" * grouped),
        "accuracy": shown("accuracy", lambda share: f"{share:.1%} {row['metric']}"),
        "test loss": shown("test_loss", "{:.4f}".format),
        "test accuracy": shown("test_accuracy", "{:.1%}".format),
        "trainable": shown("trainable_parameters", "{:,}".format),
        "tokens/s": shown("tokens_per_second", "{:,.0f}".format),
        "time": shown("seconds", terminal.duration),
        "memory": shown("peak_memory_bytes", terminal.size),
        "on disk": shown("model_bytes", terminal.size),
        "status": row["status"],
    }


def _short(value: Any) -> str:
    text = "-" if value is None else re.sub(r"([0-9a-f]{8})[0-9a-f]{24,}", r"\1", str(value)).replace("\n", r"\n")
    return text if len(text) <= LONGEST_CELL else text[: LONGEST_CELL - 1] + "…"


def _show(rows: list[dict[str, Any]]) -> None:
    grouped = len({row["loss_group"] for row in rows if row["eval_loss"] is not None}) > 1
    names = [Path(row["run"]).resolve().name for row in rows]
    names = names if len(set(names)) == len(names) else [row["run"] for row in rows]
    cells = [{"run": name} | _cells(row, grouped) for name, row in zip(names, rows, strict=True)]
    columns = [name for name in cells[0] if any(each[name] != "-" for each in cells)]
    table = Table(box=None, pad_edge=False)
    for name in columns:
        table.add_column(Text(terminal.printable(name)), overflow="fold")
    for each in cells:
        table.add_row(*(Text(terminal.printable(each[name])) for name in columns))
    whole = terminal.console.options.update_width(10_000)
    if terminal.console.is_terminal and terminal.console.measure(table, options=whole).maximum > terminal.console.width:
        for each in cells:  # squeezed columns would break up the figures
            terminal.say(each["run"], style="bold")
            terminal.say("  " + ", ".join(f"{name} {each[name]}" for name in columns[1:] if each[name] != "-"))
    else:
        for line in terminal.console.render_lines(table, whole, pad=False):
            terminal.say("".join(segment.text for segment in line).rstrip())
    if grouped:
        terminal.say(
            "\nOnly losses with the same [number] are comparable: the others have other data, tokens or objectives."
        )
