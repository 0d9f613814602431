"""LoRA, QLoRA and other PEFT methods, through whole runs."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from test_run import plain_eval_loss
from transformers import AutoTokenizer

import finetune
from finetune import InputError
from finetune.model import adapters, lora, probes
from finetune.model.load import load_base
from finetune.model.lora import fused_forward, plain_lora_layers
from finetune.model.origin import find_model
from finetune.model.saved import open_model
from finetune.settings import Settings
from finetune.training import checkpoints

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LORA = {"peft_type": "LORA", "r": 4, "target_modules": "all-linear"}
CONFIGS = {
    "dora": LORA | {"use_dora": True},
    "rslora": LORA | {"use_rslora": True},
    "pissa": LORA | {"init_lora_weights": "pissa"},
    "on the head": LORA | {"target_modules": ["q_proj", "lm_head"]},
    "whole head": LORA | {"modules_to_save": ["lm_head"]},
    "ia3": {"peft_type": "IA3"},
    "loha": {"peft_type": "LOHA", "target_modules": ["q_proj", "v_proj", "down_proj"]},
    "adalora": {"peft_type": "ADALORA", "init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 1},
    "prompt": {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4},
    "prefix": {"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 4},
}


def method(name):
    if name in ("lora", "qlora"):
        return {"method": name}
    Path("adapter.json").write_text(json.dumps(CONFIGS[name]))
    return {"peft_config": "adapter.json"}


def saved(run):
    return load_file(run.final / "adapter_model.safetensors")


def reopened(run):
    return open_model(find_model(Settings(model=run.folder)), torch.device("cpu"), "fp32")


@pytest.mark.parametrize("name", ["lora", "qlora", *CONFIGS])
def test_each_method_learns_and_has_the_losses_of_the_plain_path(name):
    settings = tiny.job(max_steps=6, learning_rate=5e-2 if name == "adalora" else 3e-3, **method(name))
    fast, plain = finetune.run(**settings, max_batch_tokens=120), finetune.run(**settings, plain=True)
    assert fast.metrics["eval_loss"] < fast.metrics["base_eval_loss"] - 1e-3
    for key in ("loss", "eval_loss"):
        assert tiny.history(fast, key) == pytest.approx(tiny.history(plain, key), rel=1e-4)
    on = {key for key, each in fast.record["shortcuts"].items() if each["on"]}
    assert ("flat_rows" in on, "chunked_head" in on) == (name not in ("prompt", "prefix"), name != "adalora")
    assert ("fused_lora" in on) == (name in ("lora", "qlora", "rslora", "pissa", "on the head", "whole head"))
    if name not in ("qlora", "adalora"):  # for these, stock PEFT has another base, and no loss when loaded to infer
        assert plain_eval_loss(fast.final, AutoPeftModelForCausalLM) == pytest.approx(
            fast.metrics["eval_loss"], rel=1e-5
        )


def test_adalora_ends_with_its_target_rank():
    values = [each for key, each in saved(finetune.run(**tiny.job(**method("adalora")))).items() if "lora_E" in key]
    assert sum(each.count_nonzero() for each in values) == 2 * len(values) == 8


@pytest.mark.parametrize("name", ["lora", "qlora"])
def test_the_base_is_held_in_16_bits_or_fewer_and_the_adapter_in_32(name, monkeypatch):
    kinds, seal = set(), checkpoints.save_companions

    def looking(job, model, path):
        kinds.update((each.requires_grad, each.dtype) for each in model.parameters())
        seal(job, model, path)

    monkeypatch.setattr(checkpoints, "save_companions", looking)
    run = finetune.run(**tiny.job(method=name, precision="bf16"))
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)} | (
        {(False, torch.uint8)} if name == "qlora" else set()
    )
    assert all(each["on"] for key, each in run.record["shortcuts"].items() if key in ("flat_rows", "chunked_head"))
    parameters = run.record["parameters"]
    assert parameters["trainable"] == sum(each.numel() for each in saved(run).values())
    assert parameters["total"] - parameters["trainable"] == tiny.model().num_parameters()


def test_lora_has_its_defaults_and_records_its_base():
    run = finetune.run(**tiny.job(method="lora", learning_rate=None))
    config = json.loads((run.final / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (16, 32, tiny.folder())
    assert max(tiny.history(run, "learning_rate")) == 2e-4
    layers = {key.split(".")[-3] for key in saved(run) if "lora_A" in key}
    assert layers == {f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")}


@pytest.mark.parametrize("targets", [None, ["q_proj"]])
def test_the_towers_of_a_multimodal_model_get_no_adapter(targets):
    keys = [
        key for key in saved(finetune.run(**tiny.job("gemma3", method="lora", lora_targets=targets))) if "lora_" in key
    ]
    assert len(keys) == 2 * 2 * (1 if targets else 7)
    assert all("language_model" in key for key in keys)


@pytest.mark.parametrize(
    ("name", "layer"),
    [("mixtral", "experts"), ("llama4", "experts"), ("gpt2", "c_fc"), ("lfm2", "in_proj"), ("mamba", "in_proj")],
)
def test_lora_reaches_the_layers_of_other_architectures(name, layer):
    run = finetune.run(**tiny.job(name, method="lora"))
    trained = [value for key, value in saved(run).items() if layer in key and "lora_B" in key]
    assert trained
    assert all(each.any() for each in trained)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "lora", "lora_targets": ["q_proj", "v_prj"]}, "v_prj matches no layer.*\n.*did you mean v_proj"),
        ({"lora_rank": 8}, "--lora-rank has no effect"),
        ({"method": "full", "peft_config": "adapter.json"}, "--peft-config has no effect"),
        ({"peft_config": "adapter.json", "lora_rank": 8}, "--lora-rank has no effect beside"),
        ({"peft_config": "adapter.json"}, "no setting lora_alfa\n.*did you mean lora_alpha"),
        ({"peft_config": "missing.json"}, "cannot be read"),
    ],
)
def test_adapter_settings_that_would_be_ignored_are_refused_without_weights(settings, message):
    Path("adapter.json").write_text(json.dumps(LORA | {"lora_alfa": 8}))
    with pytest.raises(InputError, match=message):
        finetune.preview(**tiny.job(**settings))


def test_all_linear_may_be_typed_as_a_target():
    assert len(saved(finetune.run(**tiny.job(method="lora", lora_targets=["all-linear"], max_steps=1)))) == 2 * 2 * 7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_dropout": 0.1}, "fused experts.*\n.*targets q_proj k_proj v_proj o_proj$"),
        ({"lora_targets": ["down_proj"]}, "the experts are not layers.*experts.down_proj"),
    ],
)
def test_what_fused_experts_cannot_take_is_refused_with_a_way_out(settings, message):
    with pytest.raises(InputError, match=message):
        finetune.run(**tiny.job("mixtral", method="lora", **settings))


@pytest.mark.parametrize(("name", "other"), [("prefix", "gpt2"), ("adalora", "phi")])
def test_a_saved_adapters_config_serves_for_another_model(name, other):
    config = json.loads((finetune.run(**tiny.job(**method(name))).final / "adapter_config.json").read_text())
    Path("theirs.json").write_text(json.dumps(config | {"revision": "of-their-base"}))
    run = finetune.run(**tiny.job(other, peft_config="theirs.json"))
    assert json.loads((run.final / "adapter_config.json").read_text())["revision"] is None


def stock_adapter(**changes):
    get_peft_model(tiny.model(), LoraConfig(init_lora_weights=False)).save_pretrained("adapter")
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return "adapter"


def test_an_adapter_with_its_bases_config_and_a_stale_revision_is_still_an_adapter():
    shutil.copy(Path(tiny.folder(), "config.json"), stock_adapter(revision="main"))
    origin = find_model(Settings(model="adapter"))
    assert (origin.base.name, origin.base.revision, Path(origin.adapter.name).name) == (tiny.folder(), None, "adapter")


@pytest.mark.parametrize(
    ("changes", "message"), [({"peft_type": None}, "needs both"), ({"task_type": "SEQ_CLS"}, "for the task SEQ_CLS")]
)
def test_a_saved_adapter_that_cannot_be_continued_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        finetune.preview(**tiny.job(model=stock_adapter(**changes)))


def test_targets_that_are_not_names_are_refused():
    Path("adapter.json").write_text(json.dumps(LORA | {"target_modules": 5}))
    with pytest.raises(InputError, match="target_modules cannot be 5"):
        finetune.preview(**tiny.job(peft_config="adapter.json"))


def test_a_4_bit_model_that_overflows_fp16_is_trained_in_fp32():
    model = tiny.model()
    for each in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.gate_proj):
        each.weight.data *= 1e3
    model.save_pretrained("model")
    model = load_base(find_model(Settings(model="model")), torch.device("cpu"), torch.float16, four_bit=True)
    result = probes.probe(get_peft_model(model, LoraConfig()), "fp16", probes.probe_sequences(tiny.sequences([40]), 64))
    assert result.forward.precision == "fp32"


def lora_layer():
    torch.manual_seed(0)
    base = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False)).bfloat16()
    return get_peft_model(base, LoraConfig(target_modules=["0"], init_lora_weights=False)).base_model.model[0]


def test_the_fused_forward_keeps_a_young_adapters_output_in_bf16():
    layer, x = lora_layer(), torch.randn(2048, 64).bfloat16()
    layer.lora_B.default.weight.data *= 1e-3  # a small part of one rounding of the base's output
    young = layer.lora_B.default(layer.lora_A.default(x.float()))
    with torch.autocast("cpu", torch.bfloat16):
        change = (fused_forward(layer, x) - layer.base_layer(x)).float()
    assert ((change * young).sum() / young.square().sum()).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("model", "name"), [("llama", "qlora"), ("phi", "qlora"), ("gpt2", "qlora"), ("gpt2", "lora")])
def test_a_young_adapter_counts_in_full_on_every_kind_of_base_layer(model, name):
    run = finetune.run(**tiny.job(model, method=name, precision="bf16", max_steps=1))
    assert run.record["shortcuts"]["fused_lora"]["on"]
    layer = plain_lora_layers(open_model(find_model(Settings(model=run.folder)), torch.device("cpu"), "bf16"))[0]
    x, up = torch.randn(8192, 64, generator=torch.Generator().manual_seed(0)).bfloat16(), layer.lora_B.default.weight
    up.data *= 1e-2
    young = layer.lora_B.default(layer.lora_A.default(x.float())) * layer.scaling["default"]
    with torch.autocast("cpu", torch.bfloat16):
        adapted = fused_forward(layer, x)
        up.data.zero_()
        change = (adapted - fused_forward(layer, x)).float()
    assert ((change * young).sum() / young.square().sum()).item() == pytest.approx(1, abs=0.1)


def test_a_fused_layer_that_is_slightly_wrong_is_caught(monkeypatch):
    fused = lora.fused_forward
    monkeypatch.setattr(lora, "fused_forward", lambda layer, x: fused(layer, x) * 1.001)
    assert "differs from PEFT's" in finetune.run(**tiny.job(method="lora")).record["shortcuts"]["fused_lora"]["reason"]


def test_the_fused_forward_takes_an_expert_that_got_no_tokens():
    assert fused_forward(lora_layer(), torch.zeros(0, 64, dtype=torch.bfloat16)).shape == (0, 64)


@pytest.mark.parametrize("targets", [["in_proj", "dt_proj"], ["dt_proj"]])
def test_an_adapter_on_a_layer_that_is_never_called_is_refused(targets):
    with pytest.raises(InputError, match="no gradient in .*dt_proj"):
        finetune.run(**tiny.job("mamba", method="lora", lora_targets=targets))


@pytest.mark.parametrize("name", ["lora", "qlora", "adalora", "prompt", "whole head"])
def test_training_continues_from_a_saved_adapter(name):
    first = finetune.run(**tiny.job(**method(name)))
    second = finetune.run(**tiny.job(model=first.folder, max_steps=6))
    assert second.record["model"] == first.record["model"]
    assert second.metrics["eval_loss"] < second.metrics["base_eval_loss"] == pytest.approx(first.metrics["eval_loss"])


def test_full_tuning_can_start_from_an_adapter():
    first = finetune.run(**tiny.job(method="lora"))
    second = finetune.run(**tiny.job(model=first.final, method="full"))
    assert second.metrics["base_eval_loss"] == pytest.approx(first.metrics["eval_loss"], rel=1e-5)
    assert second.record["parameters"]["trainable"] == tiny.model().num_parameters()


def test_an_adapter_whose_weights_do_not_fit_its_layers_is_refused():
    run = finetune.run(**tiny.job(method="lora"))
    weights = {key.replace("base_model.model.", "other."): value for key, value in saved(run).items()}
    (run.final / "adapter_model.safetensors").unlink()
    save_file(weights, run.final / "adapter_model.safetensors")
    with pytest.raises(InputError, match="no-op|cannot be loaded"):
        reopened(run)


def test_a_run_whose_saved_weights_differ_from_the_trained_ones_fails(monkeypatch):
    copy = checkpoints.copy_model

    def spoiling(checkpoint, to):
        copy(checkpoint, to)
        weights = load_file(to / "adapter_model.safetensors")
        (to / "adapter_model.safetensors").unlink()
        save_file(
            {key: value * ("lora_B" not in key) for key, value in weights.items()}, to / "adapter_model.safetensors"
        )

    monkeypatch.setattr(checkpoints, "copy_model", spoiling)
    with pytest.raises(finetune.Failure, match="does not load back"):
        finetune.run(**tiny.job(method="lora", output_dir="out"))
    assert not Path("out/final").exists()


def chats(spare_tokens):
    """Settings for a template whose turn tokens are new: in the vocabulary's padding, or beyond it."""
    tokenizer = AutoTokenizer.from_pretrained(tiny.folder())
    tokenizer.add_tokens([f"<spare{n}>" for n in range(spare_tokens)])
    tokenizer.save_pretrained("tokenizer")
    Path("chat.jinja").write_text(tiny.CHAT_TEMPLATE)
    rows = [{"prompt": f"Send {n} mugs", "completion": f"count={n}"} for n in range(25)]
    Path("chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return {"train": "chats.jsonl", "chat_template": "chat.jinja", "tokenizer": "tokenizer"}


@pytest.mark.parametrize(
    ("model", "spare", "name"), [("llama", 0, "lora"), ("llama", 8, "lora"), ("tied", 8, "lora"), ("tied", 8, "ia3")]
)
def test_the_rows_of_new_tokens_are_trained_and_saved(model, spare, name):
    run = finetune.run(**tiny.job(model, max_steps=10, learning_rate=2e-2, **chats(spare), **method(name)))
    tokenizer, trained = AutoTokenizer.from_pretrained(run.final), AutoPeftModelForCausalLM.from_pretrained(run.final)
    messages = [{"role": "user", "content": "Send 3 mugs"}, {"role": "assistant", "content": "count=3"}]
    ids = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"]])
    torch.testing.assert_close(trained(input_ids=ids).logits, reopened(run)(input_ids=ids).logits)
    end, merged = tokenizer.convert_tokens_to_ids("<|end|>"), adapters.merge(reopened(run))
    assert end in json.loads((run.final / "generation_config.json").read_text())["eos_token_id"]
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        before, after = getattr(tiny.model(model), layer)().weight, getattr(merged, layer)().weight
        starts = [before[0], before[end] if end < len(before) else before.mean(0)]
        assert min((after[end] - each).abs().max() for each in starts) > 1e-2
        assert torch.equal(after[1:300], before[1:300]) == (name == "lora")


@pytest.mark.parametrize(("model", "name"), [("gemma3", "lora"), ("llama", "lora"), ("llama", "on the head")])
def test_a_grown_vocabulary_is_saved_with_an_adapter(model, name):
    first = finetune.run(**tiny.job(model, max_steps=1, **chats(8), **method(name)))
    second = finetune.run(**tiny.job(model=first.folder, max_steps=1, train="chats.jsonl"))
    assert second.metrics["base_eval_loss"] == pytest.approx(first.metrics["eval_loss"], rel=1e-5)
    assert len(reopened(second).get_input_embeddings().weight) == len(AutoTokenizer.from_pretrained(first.final)) > 400


@pytest.mark.parametrize("name", ["full", "lora"])
@pytest.mark.parametrize("token", ["new", "untrained", "trained"])
def test_an_end_of_turn_token_that_the_model_has_not_learnt_starts_as_its_eos(name, token):
    settings, model = chats(0), tiny.model("phi")
    if token != "new":
        tokenizer = AutoTokenizer.from_pretrained("tokenizer")
        tokenizer.add_tokens(["<|start|>", "<|end|>"], special_tokens=True)
        tokenizer.save_pretrained("tokenizer")
        model.lm_head.bias.data[tokenizer.convert_tokens_to_ids("<|end|>")] = -20 if token == "untrained" else 0
    model.save_pretrained("model")
    run = finetune.run(**tiny.job(model="model", method=name, learning_rate=1e-9, max_steps=1, **settings))
    trained = reopened(run) if name == "full" else adapters.merge(reopened(run))
    end = AutoTokenizer.from_pretrained(run.final).convert_tokens_to_ids("<|end|>")
    torch.testing.assert_close(trained.lm_head.weight[end], model.lm_head.weight[end if token == "trained" else 0])


@pytest.mark.parametrize("model", ["llama", "tied"])
@pytest.mark.parametrize("name", ["lora", "dora", "ia3", "loha", "adalora", "pissa", "on the head", "whole head"])
def test_a_merged_model_equals_its_adapter(model, name):
    run = finetune.run(**tiny.job(model, **method(name)))
    merged = adapters.merge(reopened(run))
    merged.save_pretrained("merged")
    tiny.tokenizer().save_pretrained("merged")
    assert plain_eval_loss("merged") == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
    if name == "lora":
        assert merged.config.tie_word_embeddings == (model == "tied")
