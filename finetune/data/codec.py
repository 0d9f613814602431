"""Text to ids, in batches, with proof that the ids still say what the text said.

A tokenizer starts afresh at each control token. So texts are cut there, and a piece that many of them share,
such as a system prompt or an earlier turn, is encoded and checked once. A huge piece is cut between words,
because the tokenizer needs over a hundred bytes of memory for each character that it holds at once.
"""

import os
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

CHUNK = 50_000  # characters
CHUNKS_AT_ONCE = 16
LEAD_IN = 100  # characters of the text before a chunk that are encoded with it
CUTS = (re.compile(r"\w(?= \w)"), re.compile(r"\w(?=\W)"))

Damage = tuple[str, str]  # a flag's name, and its detail


class Coded(NamedTuple):
    ids: list[int]
    damage: tuple[Damage, ...] = ()


class Codec:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self.opening = opening_ids(tokenizer)
        added = list(tokenizer.added_tokens_decoder.values())
        self.control = any_of(each.content for each in added if each.special)
        self._added = any_of(each.content for each in added if each.content.strip())
        self._cut_before = None
        if self._backend and not tokenizer.split_special_tokens:
            # Whether the others match, and how much they take, depends on the text before them.
            firm = [each for each in added if each.special and not (each.lstrip or each.normalized or each.single_word)]
            self._cut_before = any_of(each.content for each in firm)

    def encode(self, texts: Sequence[str]) -> list[Coded]:
        """The ids that the tokenizer gives each text, without any that it would put around them."""
        cut = [self._pieces(text) for text in texts]
        pieces = dict.fromkeys(chain.from_iterable(cut))
        short = [piece for piece in pieces if len(piece) <= CHUNK]
        coded = dict(zip(short, self._checked(short), strict=True))
        coded.update((piece, self._in_chunks(piece)) for piece in pieces if len(piece) > CHUNK)
        return [coded[each[0]] if len(each) == 1 else _joined([coded[piece] for piece in each]) for each in cut]

    def following(self, before: list[int], whole: Coded, text: str) -> Coded:
        """The ids of `text` when it comes after the ids `before`. `whole` is the two encoded as one."""
        if not before:
            return whole
        if whole.ids[: len(before)] == before:
            return Coded(whole.ids[len(before) :], whole.damage)
        # A token straddles the boundary. Alone, `text` might gain a leading space, so it goes behind a stand-in.
        for stand_in, ids in self._stand_ins.items():
            [behind] = self.encode([stand_in + text])
            if behind.ids[: len(ids)] == ids:
                return Coded(behind.ids[len(ids) :], whole.damage or behind.damage)
        return Coded([], (("lost-text", f"{text[:40]!r} cannot be encoded apart from the text before it"),))

    @cached_property
    def _stand_ins(self) -> dict[str, list[int]]:
        texts = ["0", "a\n", ".", "a", "\u2603"]
        return {text: coded.ids for text, coded in zip(texts, self._checked(texts), strict=True) if not coded.damage}

    def _pieces(self, text: str) -> list[str]:
        if not self._cut_before or not (starts := [match.start() for match in self._cut_before.finditer(text, 1)]):
            return [text]
        return [text[start:end] for start, end in zip([0, *starts], [*starts, len(text)], strict=True)]

    def _in_chunks(self, text: str) -> Coded:
        cuts = [0]
        while (start := cuts[-1] + CHUNK // 2) + CHUNK // 2 < len(text):
            found = (pattern.search(text, start, start + CHUNK // 4) for pattern in CUTS)
            cuts.append(next((match.end() for match in found if match), start))
        spans = list(zip(cuts, [*cuts[1:], len(text)], strict=True))
        ids: list[int] = []
        damage: dict[str, str] = {}
        shared: dict[int, int] = {}  # one int object for each id takes a fifth of the memory
        for first in range(0, len(spans), CHUNKS_AT_ONCE):
            batch = spans[first : first + CHUNKS_AT_ONCE]
            lead_ins = self._ids([text[max(start - LEAD_IN, 0) : start] for start, _ in batch])
            wholes = self._checked([text[max(start - LEAD_IN, 0) : end] for start, end in batch])
            for (start, end), lead_in, whole in zip(batch, lead_ins, wholes, strict=True):
                chunk = self.following(lead_in, whole, text[start:end])
                ids += map(shared.setdefault, chunk.ids, chunk.ids)
                damage = dict(chunk.damage) | damage
        return Coded(ids, tuple(damage.items()))

    def _ids(self, texts: list[str]) -> list[list[int]]:
        if not self._backend:
            return [self.tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
        # Both stay set from whoever called the tokenizer last. Clearing them waits for every other thread.
        if self._backend.padding or self._backend.truncation:
            self._backend.no_padding()
            self._backend.no_truncation()
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _checked(self, texts: list[str]) -> list[Coded]:
        ids = self._ids(texts)
        if self._backend:
            decoded = self._backend.decode_batch(ids, skip_special_tokens=False)
        else:
            decoded = [self.tokenizer.decode(each, clean_up_tokenization_spaces=False) for each in ids]
        return [
            Coded(each) if back == text else Coded(each, self._damage(text, back))
            for each, text, back in zip(ids, texts, decoded, strict=True)
        ]

    def _damage(self, text: str, back: str) -> tuple[Damage, ...]:
        # A space put before the text, and spaces given or taken beside an added token, are how tokenizers work.
        wanted, got = (" ".join(map(str.strip, self._added.split(each))) for each in (text, back))
        if wanted == got:
            return ()
        if _folded(wanted) == _folded(got):
            return (("normalised-text", _difference(wanted, got, str)),)
        return (("lost-text", _difference(wanted, got, _folded)),)


def opening_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before a prompt: its BOS, or nothing."""
    bare, dressed = (tokenizer.encode("a", add_special_tokens=special) for special in (False, True))
    return next((dressed[:start] for start in range(len(dressed)) if dressed[start : start + len(bare)] == bare), [])


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, for the longest of `texts`. Built as a tree: some tokenizers add thousands."""

    def branches(rests: list[str]) -> str:
        by_first: dict[str, list[str]] = {}
        for rest in filter(None, rests):
            by_first.setdefault(rest[0], []).append(rest[1:])
        choices = [re.escape(first) + branches(after) for first, after in by_first.items()] + [""] * ("" in rests)
        return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"

    listed = [text for text in texts if text]
    return re.compile(f"({branches(listed) if listed else '(?!)'})")


def _joined(pieces: list[Coded]) -> Coded:
    ids: list[int] = []
    damage: dict[str, str] = {}
    for piece in pieces:
        ids += piece.ids
        if piece.damage:
            damage = dict(piece.damage) | damage
    return Coded(ids, tuple(damage.items()))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", "".join(unicodedata.normalize("NFKC", text).casefold().split()))


def _difference(wanted: str, got: str, view: Callable[[str], str]) -> str:
    """Both texts, around the first place where their views differ."""
    same = len(os.path.commonprefix([view(wanted), view(got)]))

    def excerpt(text: str) -> str:
        place = bisect_right(range(len(text)), same, key=lambda index: len(view(text[: index + 1])))
        return repr(text[max(place - 15, 0) : place + 15])

    return f"{excerpt(wanted)} becomes {excerpt(got)}"
