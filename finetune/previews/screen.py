"""The preview in the terminal: about one screen, and as clear without colour as with it."""

import re
import textwrap
from itertools import groupby

from rich.text import Text

from finetune import terminal
from finetune.checks import Finding
from finetune.data.collate import Placed
from finetune.job import Job
from finetune.previews import samples
from finetune.previews.summary import summary
from finetune.previews.tokens import Piece, Speller, visible
from finetune.terminal import plural

EXAMPLES = 3
EXAMPLE_LINES = 16
RUNS_AT_EACH_END = 2
_MARGIN = 11  # the width of `terminal.fact`'s labels
_GUTTERS = {True: ("  trained ┃", "green"), False: ("  context ┊", "dim")}


def show_preview(job: Job, findings: list[Finding], examples: bool) -> None:
    """Findings that stop the run are left to `checks.enforce`, so that each is printed once."""
    # Piped output has no width of its own.
    width = max(40, min(terminal.console.width, 140)) if terminal.console.is_terminal else 100
    if examples:
        _show_examples(job, width - _MARGIN - 1)
    for label, text in summary(job):
        lines = (
            textwrap.fill(line, width - _MARGIN, break_long_words=False, break_on_hyphens=False)
            for line in text.split("\n")
        )
        terminal.fact(label, "\n".join(lines))
    for finding in findings:
        if not finding.stops(job.settings):
            terminal.complain(finding.level, f"{finding.describe()}\n  fix: {finding.fix}")


def _show_examples(job: Job, width: int) -> None:
    step = samples.chosen_step(job)
    in_step = job.plan.examples_of(step)
    speller = Speller(job.tokenizer)
    lines: list[Text] = []
    for number, sequence in enumerate(samples.read(job.data.train, in_step[:EXAMPLES])):
        more = _example(sequence, speller.pieces(sequence.input_ids, sequence.labels), width, explain=not lines)
        if number == EXAMPLES or (lines and len(lines) + len(more) > EXAMPLE_LINES):
            break
        lines += more
    epoch = (step - 1) // job.plan.steps_per_epoch + 1
    legend = "↵ newline, → tab, · space; context has no loss"
    terminal.fact(f"step {step} ", f"epoch {epoch}, the first of its {plural(len(in_step), 'example')} ({legend})")
    for line in lines:
        terminal.console.print(line)
    terminal.say()


def _example(sequence: Placed, pieces: list[Piece], width: int, explain: bool) -> list[Text]:
    name = visible(samples.name(sequence)).replace("\n", "↵")
    lines = [Text.assemble((name, "cyan"), (f"  {samples.size(sequence)}", "dim"))]
    runs = [list(run) for _, run in groupby(pieces, key=lambda piece: piece.trained)]
    # A template's closing newline is a run of its own, and must not push the last prompt out of view.
    hidden = range(RUNS_AT_EACH_END, len(runs) - RUNS_AT_EACH_END - (not runs[-1][0].trained))
    for number, run in enumerate(runs):
        if number not in hidden:
            label, style = _GUTTERS[run[0].trained]
            for place, line in enumerate(_fit(_styled(run), width)):
                lines.append(Text.assemble((label[-1].rjust(_MARGIN) if place else label, style), " ", line))
        elif number == hidden.start:
            tokens = runs[hidden.stop][0].position - run[0].position
            lines.append(Text(f"{'⋮':>{_MARGIN}} {plural(tokens, 'token')} of other turns", style="dim"))
    if explain and len(runs[0]) == 1 and not runs[0][0].special and lines[1].cell_len < width // 2:
        lines[1].append("  (a first token is never trained)", style="dim")
    return lines


def _styled(run: list[Piece]) -> Text:
    text = Text.assemble(*((piece.text, "bold magenta" if piece.special else "") for piece in run))
    text.style = "green" if run[0].trained else ""
    # One character for one, so the styles stay in place. A single space between words needs no mark.
    marked = re.sub(r"(?<!\S) | (?!\S)", "·", text.plain)
    text.plain = marked.replace("\n", "↵").replace("\t", "→")
    return text


def _fit(text: Text, width: int) -> list[Text]:
    """Two lines at most: all of the text, or its start and its end."""
    if len(text) <= 2 * width and len(lines := text.wrap(terminal.console, width)) <= 2:
        return list(lines)
    head, tail = text[: min(width, len(text) // 2)], text[max(len(text) - width, len(text) // 2) :]
    head.truncate(width - 1)
    head.rstrip()
    while tail.cell_len > width - 1:
        tail = tail[1:]
    head.style = tail.style = text.style
    return [Text.assemble(head, ("…", "dim")), Text.assemble(("…", "dim"), tail)]
