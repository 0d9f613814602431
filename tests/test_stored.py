"""Runs that earlier releases wrote. `stored/format-1.tar.xz` is from 0.1.0."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
from test_rehearsal import weights
from test_resume import snapshot

import finetune
from finetune import Run, cli
from finetune.results.record import FORMAT_VERSION

each_method = pytest.mark.parametrize("method", ["full", "lora"])


@pytest.fixture(autouse=True, params=range(1, FORMAT_VERSION + 1))
def unpacked(request, in_a_scratch_folder):
    shutil.unpack_archive(Path(__file__).with_name("stored") / f"format-{request.param}.tar.xz", filter="data")


def test_they_are_compared():
    statuses = {Path(each["run"]).name: each["status"] for each in finetune.compare()}
    assert statuses == {"full": "finished", "lora": "finished"} | dict.fromkeys(
        ("full-stopped", "lora-stopped"), "interrupted"
    )


@each_method
def test_a_finished_one_keeps_its_identity_and_its_result(method, capsys):
    run = Run.open(Path("runs", method))
    before = snapshot(run.final)
    assert cli.main(["run", "--config", f"{run.folder}/config.yaml", "--output-dir", str(run.folder)]) == 0
    assert "finished already" in capsys.readouterr().out
    assert snapshot(run.final) == before
    finetune.export(run.folder, to="export")
    for target, options in ((run.folder, {}), ("export", {"valid": "valid.txt"})):
        loss = finetune.eval(target, precision="fp32", **options)["eval_loss"]
        assert loss == pytest.approx(run.metrics["eval_loss"], rel=1e-5)


@each_method
def test_a_stopped_one_ends_as_it_would_have(method, capsys):
    unbroken, folder = Run.open(Path("runs", method)), Path("runs", f"{method}-stopped")
    assert cli.main(["run", "--config", f"{folder}/config.yaml", "--output-dir", str(folder)]) == 0
    assert "Resuming from step 2" in capsys.readouterr().out
    resumed = Run.open(folder)
    assert tiny.history(resumed) == pytest.approx(tiny.history(unbroken), rel=1e-5)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=1e-5)
