"""Store runs for later releases to open: `python tests/stored/make.py`, once for each format version."""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import transformers

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))

import tiny  # noqa: E402
from test_resume import stopped_after  # noqa: E402

import finetune  # noqa: E402
from finetune.results.record import FORMAT_VERSION  # noqa: E402
from finetune.training import checkpoints  # noqa: E402

SMALLER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    config = transformers.AutoConfig.for_model("llama", **tiny.CONFIGS["tied"][1] | SMALLER)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    for method in ("full", "lora"):
        settings = tiny.job(model="model", method=method, max_steps=5, samples=1)
        finetune.run(**settings, output_dir=f"runs/{method}")
        stopped_after(2, settings | {"output_dir": f"runs/{method}-stopped"})
    # Nothing may name this machine, so paths are made relative, and the checkpoints sealed again.
    for each in Path().glob("runs/*/tb/*"):
        each.rename(each.with_name(".".join(each.name.split(".")[:4])))
    for each in Path("runs").rglob("*"):
        if each.suffix in (".json", ".yaml", ".md"):
            each.write_text(each.read_text().replace(f"{Path.cwd()}/", ""))
    for run in Path("runs").iterdir():
        for each in checkpoints.sealed(run):
            checkpoints.seal(run, each)
    shutil.make_archive(str(HERE / f"format-{FORMAT_VERSION}"), "xztar", owner="root", group="root")
