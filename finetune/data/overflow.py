"""What becomes of a tokenized row: kept whole, split into windows, cut short, or left out."""

from dataclasses import dataclass

from finetune.data.example import Flag


@dataclass(frozen=True, slots=True)
class Part:
    part: int  # 0 for a whole row, else the turn or window, from 1
    starts_example: bool
    input_ids: list[int]
    trained: list[bool]


@dataclass(frozen=True, slots=True)
class Outcome:
    parts: list[Part]  # empty if the row is left out
    flags: list[Flag]
    left_out: str | None = None  # the flag for which the row, or with truncation some of its tokens, was left out
    tokens_left_out: int = 0


def windows(opening: list[int], ids: list[int], max_length: int) -> list[Part]:
    """`ids` as examples that each begin with `opening`, and that together train every id once.

    The first token of an example cannot be trained. With no BOS to take that place, a window begins with the
    last token of the one before it.
    """
    lead = len(opening) or 1
    starts = list(range(0 if opening else 1, len(ids), max_length - lead))
    if opening and starts[-1] == len(ids) - 1 and max_length - lead > 1:
        starts[-1] -= 1  # a window of BOS and EOS alone would teach the model to say nothing
    return [
        Part(number, True, (opening or [ids[start - 1]]) + ids[start:end], [False] * lead + [True] * (end - start))
        for number, (start, end) in enumerate(zip(starts, [*starts[1:], len(ids)], strict=True), 1)
    ]


def fit(source: str, parts: list[Part], flags: list[Flag], max_length: int, truncate: bool) -> Outcome:
    """The outcome for the parts of one example."""
    lengths = [len(part.input_ids) for part in parts]
    if any(flag.name == "lost-text" for flag in flags):
        return Outcome([], flags, "lost-text", sum(lengths))
    too_long = max(lengths) > max_length
    if too_long and not truncate:
        return Outcome([], [*flags, Flag("too-long", source, tokens=max(lengths))], "too-long", sum(lengths))
    kept = [part for part in parts if True in part.trained[:max_length]]
    if not kept:
        cause = f"the first {max_length} tokens hold no reply" if too_long else "no token follows the first"
        flag = Flag("nothing-to-train", source, cause, max(lengths))
        return Outcome([], [*flags, flag], flag.name, sum(lengths))
    if not too_long:
        return Outcome(kept, flags)
    kept = [Part(each.part, each is kept[0], each.input_ids[:max_length], each.trained[:max_length]) for each in kept]
    cut = sum(lengths) - sum(len(part.input_ids) for part in kept)
    return Outcome(kept, [*flags, Flag("truncated", source, tokens=max(lengths))], "truncated", cut)
