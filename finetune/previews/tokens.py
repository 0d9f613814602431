"""Token ids as text that a person can read, for the terminal and for pages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from finetune.data.encoded import IGNORED
from finetune.terminal import printable

# Text can hold a real U+FFFD, so the wait for a whole character has to end somewhere.
_MOST_TOKENS_IN_A_PIECE = 16
# The joiners are not here: emoji and several scripts need them to be drawn right.
_INVISIBLE = re.compile("[\xa0\xad\u200b\u2060\ufeff]")


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)


def visible(text: str) -> str:
    """Spell out the characters that would be obeyed, or that have no look of their own."""
    return _INVISIBLE.sub(lambda match: match[0].encode("unicode_escape").decode(), printable(text))


@dataclass(frozen=True, slots=True)
class Piece:
    """One token, or the few whose bytes make whole characters together, as those of an emoji do."""

    text: str
    ids: tuple[int, ...]
    position: int
    trained: bool
    special: bool


class Speller:
    """Cuts sequences into pieces. Each distinct piece is decoded once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        added = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = added | set(tokenizer.all_special_ids)
        # SentencePiece drops the space of whatever comes first, so every piece is decoded after a word.
        self._word = tuple(tokenizer.encode("a", add_special_tokens=False))
        self._word_length = len(decode(tokenizer, self._word))
        self._texts: dict[tuple[int, ...], str] = {}

    def pieces(self, input_ids: np.ndarray, labels: np.ndarray) -> list[Piece]:
        ids = input_ids.tolist()
        kinds = [(label != IGNORED, each in self._special) for each, label in zip(ids, labels.tolist(), strict=True)]
        pieces, start = [], 0
        for end in range(1, len(ids) + 1):
            group = tuple(ids[start:end])
            text = self._text(group)
            can_grow = end < len(ids) and kinds[end] == kinds[start] and len(group) < _MOST_TOKENS_IN_A_PIECE
            if not (can_grow and text.endswith("\ufffd")):
                pieces.append(Piece(text, group, start, *kinds[start]))
                start = end
        return pieces

    def _text(self, ids: tuple[int, ...]) -> str:
        if ids not in self._texts:
            self._texts[ids] = visible(decode(self._tokenizer, self._word + ids)[self._word_length :])
        return self._texts[ids]


def abridge(pieces: list[Piece], most: int) -> list[Piece | int]:
    """At most this many pieces, from where mistakes show: the two ends, and where training first and last starts.

    A number stands for that many tokens left out.
    """
    places = np.arange(len(pieces))
    starts = [place for place in range(1, len(pieces)) if pieces[place].trained and not pieces[place - 1].trained]
    anchors = np.array([0, len(pieces) - 1, *starts[:1], *starts[-1:]])
    kept = set(np.argsort(np.abs(places[:, None] - anchors).min(axis=1), kind="stable")[:most].tolist())
    shown: list[Piece | int] = []
    for place, piece in enumerate(pieces):
        if place in kept:
            shown.append(piece)
        elif shown and isinstance(shown[-1], int):
            shown[-1] += len(piece.ids)
        else:
            shown.append(len(piece.ids))
    return shown
