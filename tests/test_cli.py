"""Flags, YAML and exit codes of `preview` and `run`."""

import functools
import json
import os
import platform
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import tiny
import torch

import finetune
from finetune import reference
from finetune.cli import main, parse
from finetune.model import hardware


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=600)


def test_help_imports_no_torch():
    done = python("-X", "importtime", "-m", "finetune", "run", "--help")
    assert (done.returncode, "--max-batch-tokens" in done.stdout) == (0, True)
    assert not {"torch", "transformers", "datasets"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_a_run_prints_nothing_of_the_libraries():
    tiny.data()
    done = python("-m", "finetune", "run", "--model", tiny.folder(), "--max-steps", "2", "--learning-rate", "1e-3")
    assert (done.returncode, done.stderr) == (0, "")
    labels = {line.split()[0] for line in done.stdout.splitlines() if line[:1].strip()}
    ours = "model memory prefixes train valid lengths steps preview device trainable batches estimate"
    ours += " step prompt before after eval took report next"
    assert {"model", "estimate", "step", "next"} <= labels <= set(ours.split())


def test_flags_win_over_yaml_and_text_stays_as_typed():
    Path("job.yaml").write_text(
        "learning-rate: 1e-4\nbatch_size: 4\nchat: false\nset: {adam_epsilon: 1e-6, adam_beta2: 0.9}\n"
    )
    words = ["--config", "job.yaml", "--batch-size", "2", "--set", "adam_beta2=0.95", "--plain", "--system", "null"]
    words += ["--prompt", "Q: {question}", "--train", "a.txt", "b.txt", "--template-arg", "enable_thinking=false"]
    assert parse(["run", *words])[1] == {
        "learning_rate": 1e-4,
        "batch_size": 2,
        "chat": False,
        "set": {"adam_epsilon": 1e-6, "adam_beta2": 0.95},
        "plain": True,
        "system": "null",
        "prompt": "Q: {question}",
        "train": ["a.txt", "b.txt"],
        "template_arg": {"enable_thinking": False},
    }


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--lerning-rate 1", "did you mean --learning-rate?"),
        ("--epochs many", "--epochs"),
        ("--batch-size 0 --precision bf61", "--batch-size cannot be 0\n  --precision cannot be bf61"),
        ("--learning-rate -1", "above 0"),
        ("--epochs 2 --max-steps 5", "--epochs has no effect"),
        ("--plain --compile", "--compile has no effect"),
        ("--set adam_beta=0.9", "did you mean adam_beta"),
        ("--set adam_beta2=high", "give it a number"),
        ("--set gradient_accumulation_steps=4", "use --batch-size"),
        ("--set lr_scheduler_type=cosin", "schedule cannot be made"),
        ("--optim adamw_bnb8bit", "did you mean adamw_bnb_8bit?"),
        ("--precision fp16 --device cpu", "loss scaling"),
        ("--device tpu", "use cpu, mps"),
        ("--max-length 5000", "use --max-length 256 or less"),
        ("--config typo.yaml", "did you mean learning_rate?"),
        ("--config broken.yaml", "not valid YAML"),
        ("--config braces.yaml", "put it in quotes"),
        ("--config missing.yaml", "cannot be read"),
        ("--train missing.txt", "missing.txt"),
        ("--train empty.txt", "empty.txt"),
        ("--train latin.txt", "--encoding"),
        ("--model ./missing", "is not a folder"),
        ("--model .", "holds no config.json"),
        ("--model custom", "--trust-remote-code"),
        ("--model weightless", "weights of"),
        ("--model headless", "would start as noise"),
        ("--revision main", "--revision has no effect"),
        ("--output-dir train.txt", "cannot be the run's folder"),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_the_fix(words, said, capsys):
    tiny.data()
    files = {
        "typo.yaml": "learning_rte: 1",
        "broken.yaml": "a: b: c",
        "braces.yaml": "prompt: {question}",
        "empty.txt": "",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    Path("latin.txt").write_bytes("café\nthé\n".encode("latin-1"))
    for name in ("custom", "weightless", "headless"):
        shutil.copytree(tiny.folder(), name)
    Path("weightless/model.safetensors").unlink()
    Path("custom/config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}))
    Path("custom/mine.py").write_text("open('ran', 'w')")
    if "headless" in words:
        tiny.model().model.save_pretrained("headless")
    assert main(["run", "--model", tiny.folder(), *words.split()]) == 2
    error = capsys.readouterr().err.partition("error: ")[2]
    assert said in error
    assert "\n  fix: " in error
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("generation_config.json", "{", "is not a JSON object"),
        ("adapter_config.json", "[]", "is not a JSON object"),
        ("generation_config.json", {"max_new_tokens": -1}, "max_new_tokens"),
        ("config.json", {"num_attention_heads": "four"}, "num_attention_heads"),
        ("config.json", {"hidden_act": "unheard"}, "cannot be built.*unheard"),
    ],
)
def test_a_broken_file_of_the_model_gets_a_message(file, content, said):
    path = Path(shutil.copytree(tiny.folder(), "model"), file)
    path.write_text(content if isinstance(content, str) else json.dumps(json.loads(path.read_text()) | content))
    with pytest.raises(finetune.InputError, match=said):
        finetune.preview(**tiny.job(model="model"))


def test_a_model_that_the_hub_does_not_give_exits_2(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["run", "--model", "nobody/no-such-model"]) == 2
    assert "nobody/no-such-model, is not a folder, and the Hub did not give it" in capsys.readouterr().err


def test_a_misspelt_keyword_is_refused_in_python_too():
    with pytest.raises(finetune.InputError, match="did you mean epochs"):
        finetune.run(epoch=2)


def test_a_gpu_that_torch_cannot_use_is_mentioned(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert hardware.choose_device(None).type == "cpu"
    assert "NVIDIA driver, but the CPU is used: torch" in capsys.readouterr().err
    with pytest.raises(finetune.InputError, match="--device cuda cannot be used"):
        hardware.choose_device("cuda")


@pytest.fixture
def start_the_driver(monkeypatch):
    """Of three GPUs. Like the real one, it reads the variable once, which torch does not count as initialising."""
    visible = functools.cache(lambda: os.environ[hardware.VISIBLE].split(","))
    monkeypatch.setenv(hardware.VISIBLE, "4,5,6")
    monkeypatch.setattr(hardware, "_shown_gpu", None)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(visible.__wrapped__()))
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: len(visible()), raising=False)
    return visible


def test_a_numbered_gpu_is_chosen_before_any_library_can_start_the_driver(start_the_driver, monkeypatch):
    monkeypatch.setattr("finetune.commands.quiet_libraries", lambda: nullcontext(start_the_driver()))
    monkeypatch.setattr("finetune.pipeline.run", lambda _: start_the_driver())
    assert finetune.run(device="cuda:1") == finetune.run(device="cuda:1") == ["5"]
    with pytest.raises(finetune.InputError, match="too late"):
        finetune.run(device="cuda:0")


def test_a_numbered_gpu_is_refused_once_the_driver_has_started(start_the_driver):
    start_the_driver()
    with pytest.raises(finetune.InputError, match="too late"):
        hardware.choose_device("cuda:1")
    assert os.environ[hardware.VISIBLE] == "4,5,6"


def test_the_settings_page_is_current():
    assert (tiny.ROOT / "docs/settings.md").read_text(encoding="utf-8") == reference.page()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the allocator is only tuned for glibc")
def test_a_run_starts_again_once_without_the_allocators_caches(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    code = "import os, finetune.allocator as a; print('start', flush=True); a.restart_without_caches()"
    done = python("-c", f"{code}; print(os.environ['GLIBC_TUNABLES'])")
    tunables = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"
    assert done.stdout.split() == ["start", "start", tunables]
