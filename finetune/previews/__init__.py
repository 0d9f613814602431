"""What will be trained, shown before it is: in JSONL files, in the terminal and on a page."""

from pathlib import Path

from finetune.checks import Finding
from finetune.data.collate import Layout, place_step
from finetune.files import write_atomically
from finetune.job import Job
from finetune.previews import jsonl, page, samples
from finetune.previews.screen import show_preview

__all__ = ["show_preview", "write_previews"]


def write_previews(folder: Path, job: Job, findings: list[Finding], layout: Layout) -> None:
    shown = {1, samples.chosen_step(job)}
    steps = {step: place_step(job.data.train, job.plan.examples_of(step), layout) for step in sorted(shown)}
    files = {"preview_first_batch.jsonl": steps[1]}
    if job.settings.step is not None:
        files[f"preview_step_{job.settings.step}.jsonl"] = steps[job.settings.step]
    folder.mkdir(parents=True, exist_ok=True)
    for name, sequences in files.items():
        write_atomically(folder / name, jsonl.lines(job.tokenizer, sequences, with_places=True))
    first = samples.read(job.data.train, samples.first_examples(job))
    write_atomically(folder / "preview_samples.jsonl", jsonl.lines(job.tokenizer, first, with_places=False))
    write_atomically(folder / "preview.html", page.preview_page(job, findings, steps, layout))
