"""Time training against `--plain` and the peers, in turns, on the same examples.

    python benchmarks/train.py DATA                     every workload and contender, three times
    python benchmarks/train.py DATA --short             fewer steps, once
    python benchmarks/train.py DATA --workloads text shared --contenders ours unsloth
    python benchmarks/train.py DATA --random-1b TOKENIZER --contenders ours plain stock     needs no network

DATA is a folder with gsm8k_train.jsonl, alpaca_en_demo.json, glaive_toolcall_en_demo.json and shakespeare.txt.
TRL and Unsloth are installed into their own environments under --peers, on first use.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import WORKLOADS, Workload

from finetune.model import hardware
from finetune.quiet import quiet_libraries
from finetune.settings import Settings
from finetune.training.arguments import default_optimizer
from finetune.training.job import make_job

CONTENDERS = ("ours", "plain", "stock", "trl", "unsloth")
PACKAGES = {"trl": ["trl==1.21.0", "peft", "bitsandbytes"], "unsloth": ["unsloth==2026.10.9"]}
WARM_STEPS = 2
COLUMNS = {"tokens/s": ",.0f", "eval tokens/s": ",.0f", "process s": ".0f", "peak GB": ".2f", "eval loss": ".4f"}


def peer_python(name: str, home: Path) -> str:
    if name not in PACKAGES:
        return sys.executable
    python = home / name / "bin" / "python"
    if not (home / name / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home / name], check=True)
        same_torch = f"torch=={metadata.version('torch').partition('+')[0]}"
        subprocess.run([python, "-m", "pip", "install", "--quiet", same_torch, *PACKAGES[name]], check=True)
        if not torch.cuda.is_available():  # PyPI's torchvision does not load beside a CPU build of torch
            subprocess.run([python, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision"], check=True)
        (home / name / "installed").touch()
    return str(python)


def random_1b(tokenizer_name: str, folder: Path) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_job(workload: Workload, model: str, data: Path, steps: int, folder: Path) -> dict[str, Any]:
    """The rows for finetune, and for the peers the very tokens and labels that it makes of them."""
    rows = workload.rows(data)
    for name, count in (("train", steps * workload.batch_size), ("valid", workload.batch_size)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in islice(rows, count)))
    device = hardware.choose_device(None)
    settings: dict[str, Any] = {
        "model": model,
        "train": str(folder / "train.jsonl"),
        "valid": str(folder / "valid.jsonl"),
        "method": workload.method,
        "batch_size": workload.batch_size,
        "epochs": 1,
        "precision": hardware.choose_precision(Settings(), device),
        "optim": default_optimizer(device.type),
    }
    if "prompt" in next(workload.rows(data)):
        settings["chat"] = False
    (folder / "config.json").write_text(json.dumps(settings))
    with quiet_libraries():
        job = make_job(Settings(**settings))
    for name, each in (("train", job.data.train), ("valid", job.data.valid)):
        parts = map(each.part, range(len(each.lengths)))
        settings[name] = [{"input_ids": part.input_ids.tolist(), "labels": part.labels.tolist()} for part in parts]
    extra = {"max_length": job.data.format.max_length, "learning_rate": job.learning_rate}
    return settings | extra | {"peer_micro_batch": workload.peer_micro_batch, "generates": workload.generates}


def measure(name: str, job: dict[str, Any], folder: Path, options: argparse.Namespace) -> dict[str, float] | None:
    if job["generates"] and name in ("plain", "trl"):  # they have no generation of their own
        return None
    ours = name in ("ours", "plain") and not job["generates"]
    with tempfile.TemporaryDirectory(dir=folder) as output:
        if ours:
            command = [sys.executable, "-m", "finetune", "run", "--config", "config.json", "--output-dir", output]
            command += ["--samples", "0"]  # the peers show no sample answers either
            command += ["--plain"] if name == "plain" else ["--compile", "true"] * options.compile
        else:
            (folder / "job.json").write_text(json.dumps(job | {"output": output}))
            command = [peer_python(name, options.peers), str(Path(__file__).with_name("peer.py")), name, "job.json"]
        environment = os.environ | {"HF_DATASETS_CACHE": str(Path(output, ".cache"))}
        environment |= {"UNSLOTH_CPU_COMPILE": "1"} if options.compile else {}
        with (folder / "log.txt").open("w") as log:
            start = time.perf_counter()
            process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        if status:
            print(f"{name} failed:\n{(folder / 'log.txt').read_text()[-1500:]}", file=sys.stderr)
            return None
        result = our_result(Path(output)) if ours else read(Path(output, "result.json"))
    timed = result["steps"][WARM_STEPS:]
    figures = (
        sum(each["tokens"] for each in timed) / sum(each["seconds"] for each in timed),
        sum(len(each["input_ids"]) for each in job["valid"]) / result["eval_seconds"],
        seconds,
        (result["device_memory"] or usage.ru_maxrss * 1024) / 1e9,
        result["eval_loss"],
    )
    return dict(zip(COLUMNS, figures, strict=True))


def read(path: Path) -> Any:
    return json.loads(path.read_text())


def our_result(folder: Path) -> dict[str, Any]:
    history, record = read(folder / "trainer_state.json")["log_history"], read(folder / "run.json")
    evaluation = [each for each in history if "eval_loss" in each][-1]
    return {
        "steps": [each for each in history if "tokens" in each],
        "eval_loss": evaluation["eval_loss"],
        "eval_seconds": evaluation["eval_runtime"],
        "device_memory": record["metrics"]["peak_memory_bytes"] if record["hardware"]["device"] == "cuda" else None,
    }


def report(workload: str, results: dict[str, list[dict[str, float]]]) -> None:
    medians = {
        name: {column: statistics.median(run[column] for run in runs) for column in COLUMNS}
        for name, runs in results.items()
        if runs
    }
    for name, figures in medians.items():
        cells = [format(figures[column], style).replace("nan", "") for column, style in COLUMNS.items()]
        ratio = f"{medians['ours']['tokens/s'] / figures['tokens/s']:.2f}" if "ours" in medians else ""
        print("| " + " | ".join([workload, name, cells[0], ratio, *cells[1:]]) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--short", action="store_true")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--compile", action="store_true", help="compile ours and Unsloth, as a long run would")
    parser.add_argument("--random-1b", metavar="TOKENIZER", help="train a random 1B Llama with this tokenizer")
    parser.add_argument("--peers", type=Path, default=Path.home() / ".cache" / "finetune-peers")
    options = parser.parse_args()
    steps, repeats = options.steps or (5 if options.short else 12), options.repeats or (1 if options.short else 3)

    first, *others = COLUMNS
    print("| " + " | ".join(["workload", "contender", first, "ours ÷ this", *others]) + " |\n|---|---|" + "--:|" * 6)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = options.random_1b and random_1b(options.random_1b, folder / "model")
        for key in options.workloads:
            job = write_job(WORKLOADS[key], model or WORKLOADS[key].model, options.data, steps, folder)
            results: dict[str, list[dict[str, float]]] = {each: [] for each in options.contenders}
            for contender in [*options.contenders] * repeats:
                results[contender] += filter(None, [measure(contender, job, folder, options)])
            report(key, results)


if __name__ == "__main__":
    main()
