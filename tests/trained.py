"""Finished runs of tiny models, shared by the tests of the commands that read them."""

import contextlib
import functools
import io
import json
import tempfile
from pathlib import Path

import tiny
from transformers import AutoTokenizer

import finetune

_home = tempfile.TemporaryDirectory(prefix="finetune-runs-")

ROWS = [{"question": f"Send {n % 7} {'big ' * (n % 4)}mugs", "answer": f"count={n % 7}"} for n in range(28)]
_PAIRS = {"train": "rows.jsonl", "valid": "rows.jsonl", "max_steps": 30, "learning_rate": 1e-2}
RUNS = {
    "text": {},
    "pairs": _PAIRS | {"prompt": r"Q: {question}\nA:", "completion": " {answer}"},
    "chat": _PAIRS | {"chat_template": "chat.jinja", "tokenizer": "tokenizer", "method": "lora", "name": "tied"},
    "qlora": {"method": "qlora"},
    "head": {"peft_config": "head.json", "name": "tied"},
    "prompt": {"peft_config": "prompt.json"},
}


def write_rows(path="rows.jsonl", rows=ROWS):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


@functools.cache
def run(name):
    with contextlib.chdir(_home.name), contextlib.redirect_stdout(io.StringIO()):
        write_rows()
        Path("chat.jinja").write_text(tiny.CHAT_TEMPLATE)
        Path("head.json").write_text(json.dumps({"peft_type": "LORA", "target_modules": ["q_proj", "lm_head"]}))
        Path("prompt.json").write_text(json.dumps({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}))
        full = AutoTokenizer.from_pretrained(tiny.folder())  # so that the template's tokens lie beyond the embeddings
        full.add_tokens([f"<spare{n}>" for n in range(8)])
        full.save_pretrained("tokenizer")
        return finetune.run(**tiny.job(**RUNS[name], output_dir=Path(_home.name, "runs", name)))
