"""preview.html."""

from collections import Counter

from finetune.checks import CHECKS, Finding
from finetune.data.collate import Layout, Placed
from finetune.job import Job
from finetune.previews import charts, samples
from finetune.previews.gallery import gallery
from finetune.previews.render import render
from finetune.previews.summary import summary
from finetune.previews.tensors import tensor_map
from finetune.previews.tokens import abridge

MOST_BYTES = 1_900_000
# What the page holds when there is room.
PIECES_OF_AN_EXAMPLE = 1024
SEQUENCES_OF_A_STEP = 256
FINDINGS = 64
ROWS_OF_A_FINDING = 64


def preview_page(job: Job, findings: list[Finding], steps: dict[int, list[Placed]], layout: Layout) -> str:
    """No count of tokens bounds the bytes that they take, so the page is halved until it fits."""
    cards = gallery(job, findings, steps)
    groups = Counter(group for card in cards for group in card.groups)
    order = ["flagged", *(f"step {step}" for step in steps), "shortest", "longest", "random"]
    rates = job.learning_rates
    fixed = {
        "job": job,
        "layout": layout,
        "steps": steps,
        "summary": summary(job),
        "check_count": len(CHECKS),
        "levels": Counter(each.level for each in findings),
        "finding_count": len(findings),
        "stops": any(each.stops(job.settings) for each in findings),
        "groups": {group: groups[group] for group in order if groups[group]},
        "flagged_ids": {card.sequence.source: card.id for card in reversed(cards) if card.findings},
        "train_ids": {samples.name(card.sequence): card.id for card in cards if not card.is_validation},
        "lengths": charts.histogram(job.data.train.lengths, job.data.format.max_length),
        "rates": charts.line_chart({"learning rate": (range(1, len(rates) + 1), rates)}),
        "name": samples.name,
        "size": samples.size,
    }
    for halvings in range(PIECES_OF_AN_EXAMPLE.bit_length()):
        most_pieces = PIECES_OF_AN_EXAMPLE >> halvings
        page = render(
            "preview.html",
            findings=findings[:FINDINGS],
            most_rows=ROWS_OF_A_FINDING >> halvings,
            maps={
                step: tensor_map(placed, min(SEQUENCES_OF_A_STEP, 2 * most_pieces)) for step, placed in steps.items()
            },
            cards=[(card, abridge(card.pieces, most_pieces)) for card in cards],
            **fixed,
        )
        if len(page.encode()) <= MOST_BYTES:
            break
    return page
