"""One source on its way through the encoder, with an account of what becomes of every row and token."""

from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import numpy as np

from finetune import terminal
from finetune.data.example import Example, Flag
from finetune.data.load import Reading
from finetune.data.prepared import Account, Flagged, Input
from finetune.data.sources import Source, require_unchanged
from finetune.data.tokenize import Encoder, Outcome
from finetune.errors import InputError
from finetune.settings import Settings

FLAGS_KEPT = 1000
FAULTS_SHOWN = 10
BATCH_ROWS = 1000
BATCH_CHARACTERS = 2_000_000
ENCODING_THREADS = 2


class Ledger:
    def __init__(self, source: Source, settings: Settings, flags: dict[str, Flagged]) -> None:
        """`flags` is added to: the training and the validation data share it."""
        self.source, self.settings, self.flags = source, settings, flags
        self.reading = Reading(source, settings)
        self.rows_left_out: Counter[str] = Counter()
        self.tokens_left_out: Counter[str] = Counter()
        self.faults: list[Flag] = []  # why the first rows were left out

    def encode(self, encoder: Encoder) -> Iterator[list[tuple[Example, Outcome]]]:
        """The rows that are kept, a batch at a time. Raises if there are none."""
        any_kept = False
        total = sum(file.size for file in self.source.files)
        with terminal.progress(f"Preparing {self.source.name}", total) as update:
            for rows in _encoded(self._batches(), encoder):
                if kept := [(example, outcome) for example, outcome in rows if self._enter(outcome)]:
                    any_kept = True
                    yield kept
                update(self.reading.position)
        require_unchanged(self.source)
        if not any_kept and self.faults:
            raise self.too_few("no row")
        if not any_kept:
            raise InputError(f"{self.source.name} is empty: it holds no example", "add examples, or name other data")

    def account(self, index: np.ndarray, held: np.ndarray) -> Input:
        """`index` describes the parts that were kept, and `held` says which of them are held out."""
        # A long text with windows on both sides counts as kept.
        held_rows = np.logical_and.reduceat(held, np.flatnonzero(index["starts_row"]))
        lengths = index["length"].astype(np.int64)
        return Input(
            self.source.name,
            self.source.hash,
            self.reading.description,
            self.settings.sample_by == "line" and all(file.kind == "text" for file in self.source.files),
            _account((~held_rows).sum(), held_rows.sum(), self.rows_left_out),
            _account(lengths[~held].sum(), lengths[held].sum(), self.tokens_left_out),
        )

    def too_few(self, how_many: str) -> InputError:
        names = {flag.name for flag in self.faults}
        longest = max(each.most_tokens for each in self.flags.values())
        if names & {"too-long", "nothing-to-train"} and longest > 1:
            fix = f"--max-length {longest} keeps the longest"
        elif names & {"template-error", "dropped-by-template"}:
            fix = "use a model or a --chat-template that takes such rows, or change the rows"
        elif "lost-text" in names:
            fix = "use a model whose tokenizer can write this text"
        else:
            fix = "mend these rows"
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self.rows_left_out.items())
        rows = "".join(f"\n  {_described(flag)}" for flag in self.faults)
        return InputError(f"{how_many} of {self.source.name} can be used (left out: {counts}){rows}", fix)

    def _batches(self) -> Iterator[list[Example]]:
        batch: list[Example] = []
        end = BATCH_CHARACTERS
        for each in self.reading:
            if isinstance(each, Example):
                batch.append(each)
            elif isinstance(each, Flag):
                self._enter(Outcome([], [each], each.name))
            else:
                self.rows_left_out[each.reason] += 1
            if len(batch) == BATCH_ROWS or self.reading.characters > end:
                yield batch
                batch, end = [], self.reading.characters + BATCH_CHARACTERS
        if batch:
            yield batch

    def _enter(self, outcome: Outcome) -> bool:
        """Count one row, and say whether it is kept."""
        for flag in outcome.flags:
            seen = self.flags.get(flag.name) or Flagged(0, 0, [])
            if len(seen.first) < FLAGS_KEPT:
                seen.first.append(flag)
            self.flags[flag.name] = Flagged(seen.count + 1, max(seen.most_tokens, flag.tokens), seen.first)
            if not outcome.parts and flag.name == outcome.left_out and len(self.faults) < FAULTS_SHOWN:
                self.faults.append(flag)
        if outcome.left_out and outcome.tokens_left_out:
            self.tokens_left_out[outcome.left_out] += outcome.tokens_left_out
        if outcome.left_out and not outcome.parts:
            self.rows_left_out[outcome.left_out] += 1
        return bool(outcome.parts)


def _encoded(batches: Iterator[list[Example]], encoder: Encoder) -> Iterator[Iterator[tuple[Example, Outcome]]]:
    """The tokenizer lets go of the GIL, so one batch is in it while its neighbours are read, rendered and written."""
    with ThreadPoolExecutor(ENCODING_THREADS) as workers:
        waiting: deque[tuple[list[Example], Future[list[Outcome]]]] = deque()
        for examples in chain(batches, [[]] * ENCODING_THREADS):
            waiting.append((examples, workers.submit(encoder.encode, examples)))
            if len(waiting) > ENCODING_THREADS:
                examples, outcomes = waiting.popleft()
                yield zip(examples, outcomes.result(), strict=True)


def _described(flag: Flag) -> str:
    cause = flag.detail if flag.name == "bad-row" else ": ".join(filter(None, (flag.name, flag.detail)))
    return f"{flag.source}: {cause}" + (f" ({terminal.plural(flag.tokens, 'token')})" if flag.tokens else "")


def _account(kept: int, held_out: int, left_out: Counter[str]) -> Account:
    return Account(int(kept + held_out + left_out.total()), int(kept), int(held_out), dict(left_out))
