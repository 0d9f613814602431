"""The JSONL previews: a line for each sequence, with the text first so that a person can read it."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from transformers import PreTrainedTokenizerBase

from finetune.data.collate import Placed
from finetune.data.encoded import IGNORED
from finetune.previews.tokens import decode


def lines(tokenizer: PreTrainedTokenizerBase, sequences: Iterable[Placed], with_places: bool) -> Iterator[str]:
    for each in sequences:
        input_ids = each.input_ids.tolist()
        record: dict[str, Any] = {"batch_item": each.batch_item} if with_places else {}
        record["source"] = each.source
        if each.part:
            record["part"] = each.part
        record["decoded_input"] = decode(tokenizer, input_ids)
        record["decoded_labels"] = decode(tokenizer, each.labels[each.labels != IGNORED].tolist())
        record["input_len"] = len(input_ids)
        if with_places:
            record |= {"micro_batch": each.micro_batch, "shape": each.shape, "row": each.row, "start": each.start}
            record |= {"shared": each.shared} if each.shared else {}
        record["tokens"] = tokenizer.convert_ids_to_tokens(input_ids)
        record["input_ids"] = input_ids
        record["labels"] = each.labels.tolist()
        yield json_line(record)


def json_line(record: dict[str, Any]) -> str:
    """One line of a JSONL file that a person can read, and can safely print."""
    return json.dumps(record, ensure_ascii=False).translate(_ESCAPED) + "\n"


# JSON lets these stand, but `str.splitlines` breaks a line at some, and a terminal obeys the others under `cat`.
_ESCAPED = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))}
