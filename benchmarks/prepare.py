"""Time uncached data preparation against that of TRL's SFTTrainer, for plain text and for chat.

    python benchmarks/prepare.py gsm8k_train.jsonl
    python benchmarks/prepare.py gsm8k_train.jsonl --rows 1000000

The data is JSON Lines with `question` and `answer`, and is written out once as text and once as messages. Each side
goes from that file to tokenized examples on disk. With --rows, only our side runs, on that many distinct rows, each
shape in a process of its own, for its time, its peak memory and the time of a second run.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import datasets
import transformers

from finetune.data.prepare import prepare
from finetune.data.tokenizer import load_tokenizer
from finetune.settings import Settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_LENGTH = 2048
SHAPES = ("text", "chat")


def write_rows(data: Path, shape: str, rows: int | None, path: Path) -> int:
    pairs = [json.loads(line) for line in data.read_text(encoding="utf-8").split("\n") if line]
    with path.open("w", encoding="utf-8") as file:
        for number, pair in zip(range(rows or len(pairs)), cycle(pairs)):
            question, answer = pair["question"], pair["answer"]
            if rows:
                question, answer = f"{number}. {question}", f"{number}. {answer}"
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            print(
                json.dumps({"text": f"{question}\n{answer}"} if shape == "text" else {"messages": messages}), file=file
            )
    return rows or len(pairs)


def ours(path: Path, tokenizer: transformers.PreTrainedTokenizerBase, cache: str) -> None:
    datasets.config.HF_DATASETS_CACHE = Path(cache)
    prepare(Settings(model=MODEL, train=path), tokenizer, MAX_LENGTH, [])


def trl_with(tokenizer: transformers.PreTrainedTokenizerBase, folder: Path) -> Callable[[Path, int | None, str], None]:
    from trl import SFTConfig, SFTTrainer

    # The smallest model that the trainer takes, so that its time is that of the data.
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))

    def trl(path: Path, processes: int | None, cache: str) -> None:
        rows = datasets.Dataset.from_json(str(path), cache_dir=cache)
        config = SFTConfig(
            str(folder), dataset_num_proc=processes, max_length=MAX_LENGTH, use_cpu=True, bf16=False, report_to=[]
        )
        SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)

    return trl


def seconds(work: Callable[[str], None], cache: str) -> float:
    start = time.perf_counter()
    work(cache)
    return time.perf_counter() - start


def best_uncached(work: Callable[[str], None], folder: Path, repeats: int) -> float:
    return min(seconds(work, tempfile.mkdtemp(dir=folder)) for _ in range(repeats))


def compare(data: Path, folder: Path, repeats: int) -> None:
    tokenizer = load_tokenizer(MODEL, None, Settings(model=MODEL))
    trl = trl_with(transformers.AutoTokenizer.from_pretrained(MODEL), folder)
    cores = os.cpu_count() or 1
    choices = [None, *(2**power for power in range(1, cores.bit_length()))]
    paths = {shape: folder / f"{shape}.jsonl" for shape in SHAPES}
    rows = max(write_rows(data, shape, None, path) for shape, path in paths.items())
    # Ours goes first: once TRL has forked its workers, the tokenizer may keep to one thread.
    our_times = {shape: best_uncached(partial(ours, paths[shape], tokenizer), folder, repeats) for shape in SHAPES}
    print(f"{rows:,} rows, {cores} cores, best of {repeats}; rows a second")
    for shape in SHAPES:
        times = {each: best_uncached(partial(trl, paths[shape], each), folder, repeats) for each in choices}
        theirs = ", ".join(f"{rows / taken:,.0f} with dataset_num_proc={each}" for each, taken in times.items())
        ratio = min(times.values()) / our_times[shape]
        print(f"{shape}: finetune {rows / our_times[shape]:,.0f}; TRL {theirs}; {ratio:.1f}x TRL's best")


def at_scale(data: Path, shape: str, rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"{shape}.jsonl"
        write_rows(data, shape, rows, path)
        work = partial(ours, path, load_tokenizer(MODEL, None, Settings(model=MODEL)))
        start = time.process_time()
        first, cpu, second = seconds(work, folder), time.process_time() - start, seconds(work, folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    times = f"{first:.0f} s ({cpu:.0f} s of CPU), again in {second:.1f} s"
    print(f"{shape}: {rows:,} rows in {times}; peak memory {peak / 1e9:.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    if arguments.rows is None:
        with tempfile.TemporaryDirectory() as folder:
            compare(arguments.data, Path(folder), arguments.repeats)
        return
    for shape in SHAPES:
        process = multiprocessing.get_context("spawn").Process(
            target=at_scale, args=(arguments.data, shape, arguments.rows)
        )
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(1)


if __name__ == "__main__":
    main()
