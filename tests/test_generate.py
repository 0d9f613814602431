"""Answers, streamed and in batches, against a greedy loop with no cache."""

import gc
import io
import weakref

import pytest
import tiny
import torch
import trained

import finetune
from finetune import InputError, cli
from finetune.model.forward import Forward
from finetune.model.origin import find_model
from finetune.model.saved import open_model
from finetune.results import generate, scoring
from finetune.results.answers import Answer, Limits, answer_all
from finetune.settings import Settings
from finetune.training.install import installed


def greedy(model, prompt, limits):
    ids = list(prompt)
    for _ in range(limits.room_after(prompt)):
        with torch.no_grad():
            token = int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax())
        if token in limits.stop_ids:
            return Answer(ids[len(prompt) :], True)
        ids.append(token)
    return Answer(ids[len(prompt) :], False)


PROMPTS = [each.input_ids.tolist() for each in tiny.sequences([3, 9, 5, 9, 14, 17, 20])]
LIMITS = Limits(list(range(0, 400, 9)), max_new_tokens=6, context=20)


@pytest.fixture
def prompts(monkeypatch):
    """The ids that the command gives to a model."""
    seen, answer_one = [], generate.answer_one
    monkeypatch.setattr(generate, "answer_one", lambda *args: seen.append(args[1]) or answer_one(*args))
    return seen


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "bloom", "lfm2", "mamba", "prompt"])
def test_batched_answers_equal_greedy_ones_taken_alone(name):
    folder = trained.run(name).folder if name == "prompt" else tiny.folder(name)
    model = open_model(find_model(Settings(model=folder)), torch.device("cpu"), "fp32")
    model.generation_config.update(repetition_penalty=5.0, do_sample=True, min_new_tokens=6)
    expected = [greedy(model, each, LIMITS) for each in PROMPTS]
    assert answer_all(Forward(model), PROMPTS, LIMITS, 100) == expected
    assert name != "llama" or {each.stopped for each in expected} == {True, False}


@pytest.mark.parametrize("name", ["dropout", "gemma2"])
def test_answering_in_the_middle_of_training_changes_nothing(name):
    model = tiny.model(name).eval()
    expected = [greedy(model, each, LIMITS) for each in PROMPTS]
    forward = Forward(model.train(), kernel="segments")
    with installed(forward, []):

        def state():
            modes = [each.training for each in model.modules()]
            config = model.generation_config.to_dict()
            return modes, config, model.forward, model.config._attn_implementation, torch.get_rng_state().tolist()

        before = state()
        assert answer_all(forward, PROMPTS, LIMITS, 100) == expected
        assert state() == before


@pytest.mark.parametrize("name", ["pairs", "chat"])
def test_the_prompt_has_the_ids_that_were_trained(name, prompts):
    run = trained.run(name)
    finetune.generate(run.folder, trained.ROWS[3]["question"], max_new_tokens=1)
    part = scoring.open_set(run.folder / "validation.arrow").part(3)
    assert prompts == [part.input_ids[: part.trained.argmax()].tolist()]


def test_the_answer_alone_is_printed_and_a_cut_is_told(capsys):
    folder = str(trained.run("pairs").folder)
    capsys.readouterr()
    assert cli.main(["generate", folder, "Send 3 mugs"]) == 0
    out, err = capsys.readouterr()
    assert (out[:7], len(out), err) == (" count=", 9, "")
    assert cli.main(["generate", folder, "--max-new-tokens", "1", "Send 3 mugs"]) == 0
    assert "cut at --max-new-tokens 1" in capsys.readouterr().err


def test_a_chat_keeps_its_history(prompts, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Send 3 mugs\n\nSend 4 mugs\n"))
    finetune.generate(trained.run("chat").final, max_new_tokens=3)
    first, second = prompts
    assert second[: len(first)] == first != second


@pytest.mark.parametrize("name", ["text", "chat"])
def test_the_base_answers_too_once_the_tuned_model_is_gone(name, monkeypatch, capsys):
    folder, models = str(trained.run(name).folder), []

    def opening(*args, **options):
        gc.collect()
        assert not any(each() for each in models)
        models.append(weakref.ref(model := open_model(*args, **options)))
        return model

    monkeypatch.setattr(generate, "open_model", opening)
    assert cli.main(["generate", folder, "--max-new-tokens=5", "--base", "Order:"]) == 0
    out = capsys.readouterr().out
    assert len(models) == 2
    if name == "text":
        models.clear()
        finetune.generate(tiny.folder(), "Order:", max_new_tokens=5)
        assert out.endswith("base:\n" + capsys.readouterr().out)


def test_what_a_model_writes_cannot_drive_the_terminal(monkeypatch, capsys):
    text = "\x1b[2J[bold]é日本"
    ids = tiny.tokenizer().encode(text)

    def answering(forward, prompt, limits, temperature, so_far):
        for count in range(1, len(ids) + 1):
            so_far(ids[:count])
        return Answer(ids, True)

    monkeypatch.setattr(generate, "answer_one", answering)
    assert finetune.generate(tiny.folder(), "Order:") == text
    assert capsys.readouterr().out == "\\x1b[2J[bold]é日本\n"


def test_sampling_follows_its_seed():
    first, again, other = (
        finetune.generate(tiny.folder(), "Order:", temperature=1, seed=seed, max_new_tokens=5) for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("typed", "settings", "text"),
    [
        (r"a\nb", {}, "a\nb"),
        (r"a\nb", {"escapes": "none"}, r"a\nb"),
        (r"$\nabla f$", {}, r"$\nabla f$"),
        ("{x}", {"prompt": r"Q: {q}\nA:"}, "Q: {x}\nA:"),
        ('{"a": "x", "b": 1.50}', {"prompt": "{a}|{b}|{a}"}, "x|1.50|x"),
    ],
)
def test_typed_text_is_read_as_the_data_was(typed, settings, text):
    assert generate.as_trained(typed, Settings(**settings)) == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": "é" * 300}, "no room for an answer"),
        ({"prompt": "a", "base": True}, "--base has nothing to show"),
        ({"prompt": "a", "system": "b"}, "--system would have no effect"),
    ],
)
def test_a_prompt_that_cannot_be_answered_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        finetune.generate(tiny.folder(), **options)


@pytest.mark.parametrize(
    ("words", "values"),
    [
        ("generate --base r 12", {"target": "r", "prompt": "12", "base": True}),
        ("generate r --base false -- --odd", {"target": "r", "prompt": "--odd", "base": False}),
        ("eval r --valid a b --json", {"target": "r", "valid": ["a", "b"], "json": True}),
        ("compare --json a b", {"runs": ["a", "b"], "json": True}),
        ("compare", {}),
    ],
)
def test_positional_arguments_may_stand_among_the_flags(words, values):
    assert cli.parse(words.split())[1] == values


@pytest.mark.parametrize(("words", "message"), [("eval", "needs a TARGET"), ("generate r two words", "put quotes")])
def test_a_missing_or_stray_word_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        cli.parse(words.split())
