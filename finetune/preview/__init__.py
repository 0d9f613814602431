"""What will be trained, shown before it is: in JSONL files, in the terminal and on a page."""

from pathlib import Path

from finetune.checks import Finding
from finetune.data.collate import Layout, place_step
from finetune.files import write_atomically
from finetune.job import Job
from finetune.preview import jsonl, samples
from finetune.preview.screen import show_preview

__all__ = ["show_preview", "write_previews"]


def write_previews(folder: Path, job: Job, findings: list[Finding], layout: Layout) -> None:
    batches = {"preview_first_batch.jsonl": 1}
    if job.settings.step is not None:
        batches[f"preview_step_{job.settings.step}.jsonl"] = samples.chosen_step(job)
    folder.mkdir(parents=True, exist_ok=True)
    sequences = samples.read(job.data.train, samples.first_examples(job))
    write_atomically(folder / "preview_samples.jsonl", jsonl.lines(job.tokenizer, sequences, with_places=False))
    for name, step in batches.items():
        placed = place_step(job.data.train, job.plan.examples_of(step), layout)
        write_atomically(folder / name, jsonl.lines(job.tokenizer, placed, with_places=True))
