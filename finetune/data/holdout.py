"""Which examples are held out for validation: a function of their tokens and the seed, never of names or order."""

import numpy as np

from finetune.errors import InputError

SHARE = 0.05
MOST_EXAMPLES = 2000


def hold_out(rows: np.ndarray, examples: np.ndarray, seed: int) -> np.ndarray:
    """Given for each example the hash of its whole row and its own hash, say whether it is held out.

    Whole rows are held out where that comes near the share. A few long documents give up windows instead.
    """
    target = min(max(round(SHARE * len(examples)), 1), MOST_EXAMPLES)
    held = _fill(rows, _sharing_no_window(rows, examples), target, seed)
    if 2 * held.sum() <= target:
        held = _fill(examples, examples, target, seed)
    if not held.any():  # every example has more copies than the share has room for
        hashes, copies = np.unique(examples, return_counts=True)
        held = examples == hashes[copies.argmin()]
    if held.all():
        raise InputError(
            "the training data has only one distinct example, so none can be held out for validation",
            "add more examples, or give --valid; it may be the same file, to see the model learn it by heart",
        )
    return held


def _sharing_no_window(rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
    """`rows`, less those that have a window in common with a different row, such as a licence at the top."""
    order = examples.argsort()
    shared = (np.diff(examples[order]) == 0) & (np.diff(rows[order]) != 0)
    return rows[~np.isin(rows, rows[np.isin(examples, examples[order][1:][shared])])]


def _fill(hashes: np.ndarray, candidates: np.ndarray, room: int, seed: int) -> np.ndarray:
    """Take groups of equal candidates in a seeded order, passing over those that do not fit."""
    groups, sizes = np.unique(candidates, return_counts=True)
    taken = []
    # RandomState's stream is frozen across NumPy releases; Generator's is not.
    for index in np.random.RandomState(seed).permutation(len(groups)):
        if sizes[index] <= room:
            taken.append(index)
            room -= sizes[index]
        if room == 0:
            break
    return np.isin(hashes, groups[taken])
