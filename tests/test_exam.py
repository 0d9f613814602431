"""Answers during and after training."""

import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tiny
import trained
from processes import in_step, run_ranks, send
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_kills import assert_same_run

import finetune
from finetune.errors import InputError
from finetune.results.evaluation import Evaluation
from finetune.results.exam import Exam, set_exam
from finetune.settings import Settings
from finetune.training.job import make_job


def pairs(name="llama", **settings):
    trained.write_rows()
    return tiny.job(name, **trained.RUNS["pairs"] | {"metric": "number", "max_new_tokens": 8} | settings)


def test_samples_show_the_first_line_of_a_text_and_change_no_loss_or_weight(capsys):
    job = tiny.job("dropout", eval_steps=2)
    run = finetune.run(**job, output_dir="with")
    printed = capsys.readouterr().out
    finetune.run(**job, output_dir="without", samples=0)
    assert_same_run("with", "without")
    assert "\nbefore " not in capsys.readouterr().out

    lines = Path("valid.txt").read_text().replace("\\n", "\n").splitlines()
    before, after = (Evaluation.load(run.folder, step).samples for step in (0, run.metrics["best_step"]))
    assert len(before) == 3
    for sample in before:
        assert sample["prompt"].startswith("Order:") and sample["prompt"].removesuffix("\n") in lines
    assert before[0]["answer"] != after[0]["answer"]
    assert all(f"\n{label} " in printed for label in ("prompt", "before", "after"))
    events = EventAccumulator(str(run.folder / "tb")).Reload().Tensors("samples/1/text_summary")
    assert [each.step for each in events] == [0, 2, 4]


def test_the_accuracy_and_the_test_scores_are_those_that_eval_gives():
    test = trained.write_rows("test.jsonl", [each | {"question": each["question"] + "!"} for each in trained.ROWS[:9]])
    run = finetune.run(**pairs(test=test, eval_steps=30, method="lora"))
    again = partial(finetune.eval, run.folder, metric="number", max_new_tokens=8)
    valid, tested = again(), again(valid=test)
    assert run.metrics["base_accuracy"] < run.metrics["accuracy"] == valid["accuracy"]
    assert run.metrics["stopped"] == valid["stopped"]
    assert (run.metrics["test_accuracy"], run.metrics["test_examples"]) == (tested["accuracy"], 9)
    assert run.metrics["test_loss"] == pytest.approx(tested["eval_loss"], rel=1e-5)
    answers = [
        [each["prediction"] for each in tiny.jsonl(path)]
        for path in (run.folder / "test_examples.jsonl", tested["output"])
    ]
    assert answers[0] == answers[1]
    (row,) = finetune.compare([run.folder])
    assert (row["accuracy"], row["test_accuracy"]) == (valid["accuracy"], tested["accuracy"])


def test_the_best_checkpoint_and_early_stopping_can_follow_the_metric(monkeypatch):
    for best_by, best, steps in (("loss", 5, 5), ("metric", 2, 4)):
        accuracies = iter([0.9, 0.1, 0.5, 0.2, 0.3, 0.4])
        monkeypatch.setattr(Exam, "scores", lambda *_, left=accuracies: {"accuracy": next(left), "stopped": 1.0})
        job = pairs(max_steps=5, eval_steps=1, warmup=0, learning_rate=1e-3, max_new_tokens=1, early_stopping=2)
        run = finetune.run(**job, best_by=best_by)
        assert (run.metrics["best_step"], run.metrics["steps"]) == (best, steps)
    assert finetune.eval(run.folder)["eval_loss"] == pytest.approx(tiny.history(run, "eval_loss")[2], rel=1e-5)


def test_two_processes_and_a_resume_give_the_answers_and_token_losses_of_one_unbroken_process():
    job = pairs(max_steps=20, eval_steps=10, max_batch_tokens=100)
    run_ranks(job | {"output_dir": "out"}, [None, partial(in_step, 13, send, signal.SIGTERM)], codes=[143, 143])
    alone = finetune.run(**job, output_dir="alone")
    np.testing.assert_allclose(*(Evaluation.load(Path(each), 0).losses for each in ("out", "alone")), atol=1e-4)
    assert Evaluation.load(Path("out"), 0).samples == Evaluation.load(alone.folder, 0).samples
    run = finetune.run(**job, output_dir="out")
    assert tiny.history(run, "eval_accuracy") == tiny.history(alone, "eval_accuracy")
    assert Evaluation.load(run.folder, 20).samples == Evaluation.load(alone.folder, 20).samples


def test_samples_are_short_in_a_short_run_unless_a_length_is_given():
    def length(**settings):
        return set_exam(make_job(Settings(**tiny.job(eval_steps=1000, **settings)))).limits.max_new_tokens

    assert [length(max_steps=5), length(max_steps=5, max_new_tokens=40), length(max_steps=1000)] == [7, 40, 165]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"metric": None, "best_by": "metric"}, "needs a --metric"),
        ({"train_on": "all"}, "nothing marks"),
        ({"test": "absent.jsonl"}, "with --test"),
        ({"test": "bad.jsonl"}, "bad.jsonl:2"),
        ({"test": "wordy.jsonl"}, "wordy.jsonl:1"),
        ({"samples": -1}, "--samples"),
    ],
)
def test_what_could_not_be_scored_is_refused_before_training(settings, words):
    trained.write_rows("bad.jsonl", [{"question": "a", "answer": "1"}, {"question": "b", "answer": None}])
    trained.write_rows("wordy.jsonl", [{"question": "a", "answer": "none"}])
    with pytest.raises(InputError, match=words):
        finetune.preview(**pairs(**settings))


def test_test_rows_that_are_trained_on_are_counted(capsys):
    finetune.preview(**pairs(test=trained.write_rows("test.jsonl", trained.ROWS[:2])))
    assert "the training data repeats 2 rows of --test" in capsys.readouterr().err


def test_a_model_copied_out_of_its_run_keeps_its_prompt_template_and_its_base():
    run = trained.run("pairs")
    shutil.copytree(run.final, "copy")
    assert finetune.generate("copy", "Send 3 mugs", base=True) == finetune.generate(run.folder, "Send 3 mugs")
    assert finetune.eval("copy", valid=trained.write_rows(), precision="fp32")["eval_loss"] == pytest.approx(
        run.metrics["eval_loss"], rel=1e-4
    )
