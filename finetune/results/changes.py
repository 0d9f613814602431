"""Where a run went less well: validation examples that it helped least, and steps whose loss stands out."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from finetune.data.encoded import Encoded, EncodedSet
from finetune.previews.tokens import Piece, Speller

# A spike is this many deviations above the steps around it, and this share above them too.
SPIKE_DEVIATIONS, SPIKE_RISE = 5.0, 0.25
NEIGHBOURS = 10  # on each side
FEWEST_STEPS = 8
MOST_RECURRING = 3


@dataclass(frozen=True)
class Change:
    """One validation sequence, with the losses of its trained tokens."""

    part: Encoded
    before: np.ndarray
    after: np.ndarray

    def pieces(self, speller: Speller, most: int) -> list[tuple[Piece, float, float] | int]:
        """Each with its loss before and after, around the token that got worst. A number is of tokens left out."""
        losses = np.zeros((2, len(self.part)))
        losses[:, self.part.trained] = self.before, self.after
        worst = np.flatnonzero(self.part.trained)[np.argmax(self.after - self.before)]
        pieces = speller.pieces(self.part.input_ids, self.part.labels)
        start = max(0, min(sum(each.position < worst for each in pieces) - most // 2, len(pieces) - most))
        kept = pieces[start : start + most]
        before, after = np.add.reduceat(losses, [each.position for each in pieces], axis=1)[:, start:].tolist()
        shown = list(zip(kept, before, after, strict=False))
        head, tail = kept[0].position, len(self.part) - kept[-1].position - len(kept[-1].ids)
        return [*[head] * bool(head), *shown, *[tail] * bool(tail)]


def least_improved(data: EncodedSet, before: np.ndarray, after: np.ndarray, most: int) -> tuple[list[Change], int]:
    """By their mean loss, the worst first; and how many in all got worse."""
    ends = np.cumsum(data.trained_lengths)
    starts = ends - data.trained_lengths
    rises = np.add.reduceat(after.astype(float) - before, starts) / data.trained_lengths
    chosen = np.argsort(-rises, kind="stable")[:most]
    changes = [Change(data.part(at), before[starts[at] : ends[at]], after[starts[at] : ends[at]]) for at in chosen]
    return changes, int((rises > 0).sum())


def recurring(steps: list[list[str]]) -> dict[str, int]:
    """The sources that more of these steps have than any other, if they are few enough to point at."""
    counts = Counter(source for sources in steps for source in sources)
    most = max(counts.values(), default=0)
    found = {source: count for source, count in counts.items() if count == most > 1}
    return found if len(found) <= MOST_RECURRING else {}


def spikes(losses: np.ndarray) -> list[tuple[int, float]]:
    """Steps, from 1, each with the usual loss around it. The highest above that comes first."""
    if len(losses) < FEWEST_STEPS:
        return []
    windows = sliding_window_view(np.pad(losses, NEIGHBOURS, constant_values=np.nan), 2 * NEIGHBOURS + 1)
    usual = np.nanmedian(windows, axis=1)
    deviation = 1.4826 * np.nanmedian(np.abs(windows - usual[:, None]), axis=1)
    rises = losses - usual
    # A loss that is only falling fast has never been lower.
    has_risen = losses > (1 + SPIKE_RISE) * np.minimum.accumulate(losses)
    found = np.flatnonzero(has_risen & (rises > np.maximum(SPIKE_DEVIATIONS * deviation, SPIKE_RISE * usual)))
    return [(int(at) + 1, float(usual[at])) for at in found[np.argsort(-rises[found], kind="stable")]]
