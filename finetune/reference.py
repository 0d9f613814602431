"""docs/settings.md, made from the settings' declarations: `python -m finetune.reference`."""

from dataclasses import Field, fields
from itertools import groupby
from typing import Any

from finetune.cli import describe, placeholder
from finetune.commands import COMMANDS
from finetune.settings import Settings, flag

INTRODUCTION = """# Settings

<!-- Made from the code by `make docs`. -->

A setting has one name in three places:

| where | example |
|---|---|
| a flag | `python -m finetune run --learning-rate 1e-4` |
| a YAML file given with `--config`; flags win | `learning-rate: 1e-4` or `learning_rate: 1e-4` |
| a keyword in Python | `finetune.run(learning_rate=1e-4)` |

A misspelt setting, or one that another makes void, is refused. Paths in a YAML file are relative to the
current folder. A setting marked ● is part of a [run's identity](runs.md#identity), and one marked ○ is so
through the content that it points to. The others may change when a run resumes.
"""
MARKS = {"result": "●", "content": "○"}


def _table(settings: list[Field[Any]], marked: bool) -> list[str]:
    rows = ["| flag | meaning |", "|---|---|"]
    for each in settings:
        usage = f"{flag(each.name)} {placeholder(each)}" if each.kw_only else placeholder(each)
        mark = MARKS.get(each.metadata["kind"], "") * marked
        cells = (
            f"`{usage.removesuffix(' false')}` {mark}".strip(),
            describe(each).replace("\\", "\\\\").replace("<", "&lt;"),
        )
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return [*rows, ""]


def page() -> str:
    lines = [INTRODUCTION, "## `preview` and `run`", ""]
    for group, settings in groupby(fields(Settings), lambda each: each.metadata["group"]):
        lines += [f"### {group.capitalize()}", "", *_table(list(settings), marked=True)]
    for name, command in COMMANDS.items():
        if command.options is not Settings:
            lines += [
                f"## `{name}`",
                "",
                command.function.__doc__ or "",
                "",
                *_table([*fields(command.options)], False),
            ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
