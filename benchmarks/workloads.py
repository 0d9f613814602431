"""The jobs that are timed: which rows, which model, which method."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
Rows = Iterator[dict[str, Any]]


def _gsm8k(data: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in (data / "gsm8k_train.jsonl").read_text(encoding="utf-8").split("\n") if line]


def text(data: Path) -> Rows:
    return ({"text": f"{row['question']}\n{row['answer']}"} for row in _gsm8k(data))


def pairs(data: Path) -> Rows:
    return ({"prompt": f"Q: {row['question']}\nA:", "completion": f" {row['answer']}"} for row in _gsm8k(data))


def after_three_shots(data: Path) -> Rows:
    rows = pairs(data)
    shots = "".join("{prompt}{completion}\n\n".format(**next(rows)) for _ in range(3))
    return ({**row, "prompt": shots + row["prompt"]} for row in rows)


def alpaca(data: Path) -> Rows:
    for row in json.loads((data / "alpaca_en_demo.json").read_text(encoding="utf-8")):
        yield {"prompt": f"{row['instruction']}\n{row['input']}".strip() + "\n", "completion": row["output"]}


def chats(data: Path) -> Rows:
    """The conversations of the tool-call file that call no tool, up to three replies each."""
    roles = {"human": "user", "gpt": "assistant"}
    for row in json.loads((data / "glaive_toolcall_en_demo.json").read_text(encoding="utf-8")):
        turns = row["conversations"][:6]
        if len(turns) > 2 and all(each["from"] in roles for each in turns) and len(json.dumps(turns)) < 2500:
            yield {"messages": [{"role": roles[each["from"]], "content": each["value"]} for each in turns]}


def documents(data: Path) -> Rows:
    whole = (data / "shakespeare.txt").read_text(encoding="utf-8")
    return ({"text": whole[start : start + 6000]} for start in range(0, len(whole), 6000))


@dataclass(frozen=True)
class Workload:
    rows: Callable[[Path], Rows]
    method: str
    model: str = SMOLLM
    batch_size: int = 16
    peer_micro_batch: int = 4  # on a CPU; on a GPU the peers take each step whole
    generates: bool = False  # nothing is trained: the validation prompts are answered


WORKLOADS = {
    "text": Workload(text, "full"),
    "pairs": Workload(pairs, "lora"),
    "shared": Workload(after_three_shots, "lora"),
    "alpaca": Workload(alpaca, "lora"),
    "chat": Workload(chats, "lora", batch_size=8),
    "documents": Workload(documents, "full", batch_size=1, peer_micro_batch=1),
    "qlora": Workload(pairs, "qlora"),
    "gpt2": Workload(text, "full", "openai-community/gpt2"),
    "generation": Workload(pairs, "full", generates=True),
}
