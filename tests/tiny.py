"""Tiny random models of many architectures, with a small byte-level tokenizer, saved as folders."""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from finetune.data.encoded import Encoded
from finetune.model.load import load_base
from finetune.model.origin import find_model
from finetune.settings import Settings

ROOT = Path(__file__).parent.parent
VOCABULARY = 400
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_home = tempfile.TemporaryDirectory(prefix="finetune-models-")

_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
# Weights larger than usual, so that attention and the softcaps matter to the loss.
_TEXT = _TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
_WINDOWED = _TEXT | {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_GPT = _TOKENS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.1}
_NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

CONFIGS = {
    "llama": ("llama", _TEXT),
    "tied": ("llama", _TEXT | {"tie_word_embeddings": True}),
    "dropout": ("gpt2", _GPT),
    "gpt2": ("gpt2", _GPT | _NO_DROPOUT),
    "gemma2": (
        "gemma2",
        _WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    ),
    "cohere": ("cohere", _TEXT | {"logit_scale": 0.25}),
    "granite": ("granite", _TEXT | {"logits_scaling": 3.0, "attention_multiplier": 0.3}),
    "phi": ("phi", _TEXT),
    "mistral": ("mistral", _TEXT | {"sliding_window": 6}),
    "mixtral": ("mixtral", _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "balanced": (
        "mixtral",
        _TEXT | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    ),
    "gpt_oss": ("gpt_oss", _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "llama4": ("llama4_text", _TEXT | {"head_dim": 16, "intermediate_size_mlp": 128, "num_local_experts": 4}),
    "longrope": (
        "phi3",
        _TEXT
        | {
            "original_max_position_embeddings": 40,
            "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8},
        },
    ),
    "gemma3": (
        "gemma3",
        {
            "text_config": _WINDOWED,
            "vision_config": _VISION | {"image_size": 16, "patch_size": 8},
            "mm_tokens_per_image": 4,
            "image_token_index": VOCABULARY - 1,
        },
    ),
    "bloom": ("bloom", _TOKENS | {"hidden_size": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.1}),
    "lfm2": ("lfm2", _TEXT | {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("mamba", _TOKENS | {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4}),
    "rwkv": ("rwkv", _TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 1}),
    "bert": ("bert", _TEXT | {"pad_token_id": 1}),
}


@functools.cache
def tokenizer():
    backend = ByteLevelBPETokenizer()
    lines = (ROOT / "train.txt").read_text().replace("\\n", " ").splitlines()
    backend.train_from_iterator(lines, VOCABULARY - 8, special_tokens=["<|eos|>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, eos_token="<|eos|>")


@functools.cache
def folder(name="llama", dtype=torch.float32):
    """Shared by the tests: copy it before changing it."""
    kind, options = CONFIGS[name]
    auto = transformers.AutoModelForImageTextToText if name == "gemma3" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **options))
    path = Path(_home.name, str(dtype), name)
    model.to(dtype).save_pretrained(path)
    tokenizer().save_pretrained(path)
    return str(path)


def model(name="llama", device="cpu"):
    return load_base(find_model(Settings(model=folder(name))), torch.device(device), torch.float32)


def sequences(lengths, seed=0):
    """Random tokens, with an untrained prompt of random length."""
    random = np.random.default_rng(seed)
    return [
        Encoded(f"rows:{line}", 0, random.integers(0, VOCABULARY - 8, n), np.arange(n) >= random.integers(1, n))
        for line, n in enumerate(lengths, 1)
    ]


def related(lengths, seed=0):
    """Sequences that each begin with some, or all, of an earlier one."""
    random, parts = np.random.default_rng(seed), sequences(lengths, seed)
    for index, part in enumerate(parts[1:], 1):
        start = parts[random.integers(index)].input_ids[: min(len(part), random.integers(0, 70))]
        part.input_ids[: len(start)] = start
    return parts


def data(train=24, valid=6):
    """Write the start of the shipped files into the current folder."""
    for name, count in (("train.txt", train), ("valid.txt", valid)):
        Path(name).write_text("".join((ROOT / name).read_text().splitlines(keepends=True)[:count]))


def job(name="llama", **settings):
    """The settings of a run that takes about a second."""
    if not Path("train.txt").exists():
        data()
    length = {} if "epochs" in settings else {"max_steps": 4}
    defaults = {"model": folder(name), "batch_size": 8, "learning_rate": 3e-3, "precision": "fp32", "device": "cpu"}
    return defaults | length | settings


def history(run, key="loss"):
    entries = json.loads((run.folder / "trainer_state.json").read_text())["log_history"]
    return [each[key] for each in entries if key in each]


def jsonl(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").split("\n") if line]


def one_by_one(model, parts):
    """The reference: the model's own loss on each example alone, as a mean over all their trained tokens."""
    total = 0
    for part in parts:
        ids, labels = (
            torch.tensor(each, dtype=torch.long, device=model.device)[None] for each in (part.input_ids, part.labels)
        )
        total = total + model(input_ids=ids, labels=labels, use_cache=False).loss * int(part.trained.sum())
    return total / sum(int(part.trained.sum()) for part in parts)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}
