import json
import signal
from functools import partial
from pathlib import Path

import processes
import pytest
import tiny
import torch
import torch.nn.functional as F
import trained
from safetensors.torch import load_file
from test_kills import assert_same_run
from test_ranks import assert_like_one_process

import finetune
from finetune.data.store import open_set
from finetune.errors import InputError


def by_hand(run, name, mse_weight):
    """The loss from the saved tensors and the untouched model alone, an example at a time."""
    saved = {key.split(".", 1)[1]: each for key, each in load_file(run.final / "model.safetensors").items()}
    assert len(saved) == 8
    model, data, losses = tiny.model(name).eval(), open_set(run.folder / "validation.arrow"), []

    def layer(key):
        return saved[f"{key}.weight"], saved[f"{key}.bias"]

    for part in map(data.part, range(len(data))):
        ids = torch.tensor(part.input_ids, dtype=torch.long)
        hidden = model.base_model(ids[None]).last_hidden_state[0, :-1]
        inner = F.gelu(F.linear(F.layer_norm(hidden, [64], *layer("layers.0")), *layer("layers.1")))
        output = F.layer_norm(hidden + F.linear(inner, *layer("layers.3")), [64], *layer("norm"))
        wanted = model.get_input_embeddings().weight[ids[1:]]
        each = 1 - F.cosine_similarity(output, wanted) + mse_weight * ((output - wanted) ** 2).mean(1)
        losses.append(each[torch.tensor(part.trained[1:])])
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize(("name", "plain"), [("llama", False), ("dropout", True)])
def test_the_head_alone_learns_the_stated_loss_and_can_be_continued_from(name, plain):
    run = finetune.run(**tiny.job(name, objective="latent", latent_mse=0.5, plain=plain))
    loss = run.metrics["eval_loss"]
    assert run.metrics["base_eval_loss"] > loss == pytest.approx(by_hand(run, name, 0.5), rel=1e-5)
    assert run.record["parameters"]["trainable"] == 2 * 64 * 64 + 6 * 64
    assert json.loads((run.final / "adapter_config.json").read_text())["hidden_size"] == 64
    figures = finetune.eval(run.folder)
    assert (figures["eval_loss"], figures["perplexity"]) == (pytest.approx(loss, rel=1e-5), None)
    assert 'id="least"' in (run.folder / "report.html").read_text(encoding="utf-8")
    further = finetune.run(**tiny.job(model=run.folder))
    assert further.metrics["eval_loss"] < further.metrics["base_eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_it_resumes_bit_for_bit_and_two_processes_train_it_as_one_does():
    job = tiny.job("dropout", objective="latent", max_steps=5, eval_steps=2)
    processes.run_ranks(job | {"output_dir": "out"})
    assert_like_one_process("out", job)  # which it would not be, if the frozen model had dropout
    stop = partial(processes.in_step, 3, processes.send, signal.SIGTERM)
    with processes.started(job | {"output_dir": "resumed"}, stop) as child:
        assert child.wait() == 143
    finetune.run(**job, output_dir="resumed")
    assert_same_run("resumed", "alone")


def test_what_makes_no_sense_for_a_head_says_so():
    run = finetune.run(**tiny.job(objective="latent", precision="bf16", max_steps=1))
    for attempt in (
        partial(finetune.generate, run.folder, "Order"),
        partial(finetune.export, run.folder, to="exported"),
        partial(finetune.eval, run.folder, metric="exact"),
        partial(finetune.preview, **tiny.job(objective="latent", metric="exact")),
        partial(finetune.preview, **tiny.job(objective="latent", method="lora")),
        partial(finetune.preview, **tiny.job(objective="latent", model=trained.run("chat").folder)),
        partial(finetune.preview, **tiny.job(objective="tokens", model=run.folder)),
        partial(finetune.preview, **tiny.job(latent_mse=1)),
    ):
        with pytest.raises(InputError, match="latent"):
            attempt()
    assert not Path("exported").exists()
    assert [each["loss_group"] for each in finetune.compare([run.folder, trained.run("text").folder])] == [1, 2]
