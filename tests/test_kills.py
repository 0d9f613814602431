"""Real processes and real signals: however a run is ended, it resumes to the weights of an unbroken one."""

import json
import random
import signal
from functools import partial
from pathlib import Path

import processes
import pytest
import tiny
import torch
from processes import in_step, send
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_resume import snapshot

import finetune
from finetune import Run

RECIPES = {
    "dropout": {"max_batch_tokens": 150},
    "8-bit AdamW": {"optim": "adamw_bnb_8bit"},
    "LoRA": {"method": "lora", "lora_dropout": 0.1},
}
# Of a moment's step and what happens in it. An epoch has three steps.
PLACES = {
    "in a save": lambda step, what: step > 3 and "checkpoint-" in what,
    "in the second epoch": lambda step, what: 4 <= step <= 6 and what == "forward",
    "in the rehearsal or while final/ is made": lambda step, what: ".rehearsal" in what or ".final" in what,
    "anywhere": lambda step, what: True,
}
KILLS = 20 if processes.LONG else 3


def assert_same_run(folder, unbroken):
    run, other = Run.open(Path(folder)), Run.open(Path(unbroken))
    steps = run.metrics["steps"]
    for key in ("loss", "eval_loss"):
        assert tiny.history(run, key) == tiny.history(other, key)
    for place in ("final", f"checkpoint-{steps}"):
        mine, theirs = (load_file(next((each.folder / place).glob("*.safetensors"))) for each in (run, other))
        torch.testing.assert_close(mine, theirs, rtol=0, atol=0)
    assert {each.name for each in run.folder.iterdir()} == {each.name for each in other.folder.iterdir()}
    events = EventAccumulator(str(run.folder / "tb")).Reload()
    assert [each.step for each in events.Scalars("train/loss")] == list(range(1, steps + 1))
    for tag, key in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        assert [each.value for each in events.Scalars(tag)] == pytest.approx(tiny.history(run, key))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_killed_at_any_moment_ends_bit_for_bit_as_an_unbroken_one(recipe):
    settings = tiny.job("dropout", max_steps=8, eval_steps=2, **RECIPES[recipe])
    processes.run(settings | {"output_dir": "unbroken"}, partial(processes.count_moments, "unbroken"))
    moments = tiny.jsonl("unbroken.moments")
    for seed in range(list(RECIPES).index(recipe), KILLS, len(RECIPES)):
        chance, place, folder = random.Random(seed), list(PLACES.values())[seed % len(PLACES)], f"killed{seed}"
        fatal = chance.choice([index for index, moment in enumerate(moments) if place(*moment)])
        killer = partial(processes.count_moments, folder, fatal, chance.uniform(0, 0.004))
        processes.run(settings | {"output_dir": folder}, killer, code=-signal.SIGKILL)
        print(f"kill {seed} came at", tiny.jsonl(f"{folder}.moments")[-1])
        if Path(folder, "run.json").exists():
            assert Run.open(Path(folder)).status in ("previewed", "interrupted", "finished")
        if Path(folder, "final").exists():
            assert snapshot(f"{folder}/final").keys() == {
                Path(folder, "final", each.name) for each in Path("unbroken/final").iterdir()
            }
        finetune.run(**settings, output_dir=folder)
        assert_same_run(folder, "unbroken")


def test_signals_one_after_another_lose_nothing_that_was_saved():
    settings = tiny.job("dropout", max_steps=9, output_dir="out")

    def saved():
        return sorted(each.parent.name for each in Path("out").glob("*/complete.json"))

    output = processes.run(settings, partial(in_step, 2, send, signal.SIGTERM, signal.SIGTERM), code=143)
    assert ("Stopped, and saved" in output, saved()) == (True, ["checkpoint-2"])
    output = processes.run(settings, partial(in_step, 5, send, signal.SIGINT, signal.SIGINT), code=130)
    assert ("and saved" in output, saved(), Run.open(Path("out")).status) == (False, ["checkpoint-3"], "interrupted")
    finetune.run(**settings)
    finetune.run(**settings | {"output_dir": "unbroken"})
    assert_same_run("out", "unbroken")


def test_a_live_run_is_left_alone_and_a_killed_one_is_known_for_what_it_is():
    settings = tiny.job(max_steps=6, output_dir="out")
    with processes.started(settings, partial(in_step, 5, processes.hold)) as child:
        processes.wait_until(Path("held").exists)
        before = snapshot("out")
        assert finetune.preview(**settings, restart=True, step=2).status == "running"
        for command, change in ((finetune.run, {}), (finetune.run, {"restart": True}), (finetune.preview, {"seed": 1})):
            with pytest.raises(finetune.InputError, match="another process is using|holds another run"):
                command(**settings | change)
        assert {path.name for path, now in snapshot("out").items() if before.get(path) != now} <= {
            "preview.html",
            "preview_step_2.jsonl",
        }
        child.process.kill()
        child.wait()
    assert Run.open(Path("out")).status == finetune.preview(**settings).status == "interrupted"
    assert Path("out/run.json").read_bytes() == before[Path("out/run.json")]
    with pytest.raises(finetune.InputError), pytest.MonkeyPatch.context() as patch:
        patch.setattr("finetune.model.hardware.memory_capacity", lambda _: 0)
        finetune.run(**settings)
    assert "killed" in json.loads(Path("out/run.json").read_text())["error"]
