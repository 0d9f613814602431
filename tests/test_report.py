import html
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import tiny
import trained
from hypothesis import given, settings
from hypothesis import strategies as st

import finetune
from finetune.data.store import open_set
from finetune.errors import Failure, Interrupted
from finetune.results.changes import least_improved, recurring, spikes
from finetune.results.evaluation import BASE, Evaluation
from finetune.training.guard import Guard


def page(folder):
    return Path(folder, "report.html").read_text(encoding="utf-8")


def section(text, name):
    return html.unescape(re.search(f'<section id="{name}">.*?</section>', text, re.DOTALL)[0])


def test_the_examples_that_improved_least_are_those_that_eval_finds():
    run = trained.run("pairs")
    data = trained.write_rows()
    options = {"valid": data, "prompt": r"Q: {question}\nA:", "completion": " {answer}", "precision": "fp32"}
    base, tuned = (tiny.jsonl(finetune.eval(each, **options)["output"]) for each in (tiny.folder(), run.folder))
    rises = {a["source"]: (b["loss"] - a["loss"], a["loss"], b["loss"]) for a, b in zip(base, tuned, strict=True)}
    before, after = (Evaluation.load(run.folder, step).losses for step in (0, run.metrics["best_step"]))
    changes, worse = least_improved(open_set(run.folder / "validation.arrow"), before, after, 8)
    assert [each.part.source for each in changes] == sorted(rises, key=rises.get, reverse=True)[:8]
    assert worse == sum(each[0] > 0 for each in rises.values())
    for each in changes:
        assert (each.before.mean(), each.after.mean()) == pytest.approx(rises[each.part.source][1:], abs=1e-4)
    text = page(run.folder)
    assert re.findall("<h3>(.*?)</h3>", section(text, "least")) == [each.part.source for each in changes]
    assert f"best: step {run.metrics['best_step']}<" in text
    assert "Q: Send 0 mugs" in section(text, "answers")


def test_a_spike_names_the_line_behind_it():
    lines = ["Order: one mug"] * 29
    lines.insert(11, "zq#j 81 %% kXv ~ Wp!7 ^y")
    Path("train.txt").write_text("\n".join(lines))
    Path("valid.txt").write_text("Order: one mug.")
    run = finetune.run(**tiny.job(batch_size=1, epochs=2, learning_rate=1e-2))
    assert re.findall(r"train\.txt:\d+", section(page(run.folder), "spikes"))[0] == "train.txt:12"


@settings(derandomize=True, deadline=None)
@given(st.integers(8, 300), st.floats(0.5, 1), st.data())
def test_a_falling_loss_has_no_spike_and_a_jump_is_one(steps, decay, data):
    assert spikes(0.1 + 5 * decay ** np.arange(steps)) == []
    losses, step = np.linspace(2, 1.5, steps), data.draw(st.integers(2, steps))
    losses[step - 1] = 4
    assert [each for each, _ in spikes(losses)] == [step]


def test_a_line_is_pointed_at_only_if_it_is_in_more_spikes_than_the_rest():
    assert recurring([["a", "b"], ["c", "a"], ["a", "b"]]) == {"a": 3}
    assert recurring([["a", "b"]]) == recurring([list("abcd")] * 2) == recurring([]) == {}


def test_the_users_text_stays_text_and_the_page_is_small_and_offline():
    markup = '</dd><script>alert(1)</script><img src="x">'
    rows = [{"prompt": f"{markup} {n}", "completion": "<&>" * 60} for n in range(40)]
    run = finetune.run(
        **tiny.job(train=trained.write_rows("<b>.jsonl", rows), valid="<b>.jsonl", samples=40, max_steps=1)
    )
    text = page(run.folder)
    assert markup in section(text, "answers")
    assert (text.count("<script"), "<img" in text, "<b>" in text, "://" in text) == (1, False, False, False)
    assert len(text.encode()) < 2_000_000


def test_a_run_that_stops_has_a_report_and_a_damaged_evaluation_does_not_keep_it_from_finishing(monkeypatch):
    def in_step(step, action):
        monkeypatch.setattr(
            Guard,
            "on_step_begin",
            lambda _, __, state, *___, **more: action(more) if state.global_step == step - 1 else None,
        )

    def break_weights(given):
        given["model"].lm_head.weight.data.fill_(float("nan"))

    job = tiny.job(max_steps=6, eval_steps=2, output_dir="out")
    in_step(3, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        finetune.run(**job)
    assert all(each in page("out") for each in ("3 of 6 steps", "was interrupted", "best: step 2<", 'id="answers"'))
    assert finetune.eval("out/checkpoint-2")["examples"] == 6
    in_step(5, break_weights)
    with pytest.raises(Failure):
        finetune.run(**job)
    assert "at step 5 the loss is nan" in section(page("out"), "result")
    monkeypatch.delattr(Guard, "on_step_begin")
    Path("out", BASE).write_bytes(Path("out", BASE).read_bytes()[:100])
    assert finetune.run(**job).status == "finished"
    assert "6 of 6 steps" in page("out")
