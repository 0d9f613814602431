"""Train one job with a peer, in the peer's own environment: `peer.py stock|trl|unsloth JOB.json`.

Each peer gets the examples already tokenized, grouped by length, and no activation checkpointing. It evaluates
before and after, and saves a checkpoint, as finetune does. Generation is timed here for finetune too, as `ours`.
"""

import json
import math
import sys
import time
from pathlib import Path

NAME, JOB = sys.argv[1], json.loads(Path(sys.argv[2]).read_text())
if NAME == "unsloth":
    import unsloth  # it must be imported before the libraries that it patches

import datasets  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LORA = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.0, "target_modules": LAYERS}
NEW_TOKENS = 48
UNUSED_TOKEN = 5  # as the stop token, so that every answer runs to its limit
CUDA = torch.cuda.is_available()


def load():
    full, four_bit = JOB["method"] == "full", JOB["method"] == "qlora"
    dtype = torch.bfloat16 if JOB["precision"] == "bf16" and not full else torch.float32
    if NAME == "unsloth":
        model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
            JOB["model"], max_seq_length=JOB["max_length"], load_in_4bit=four_bit, full_finetuning=full,
            dtype=dtype if full else None, use_gradient_checkpointing=False,
        )  # fmt: skip
        if not full:
            model = unsloth.FastLanguageModel.get_peft_model(model, use_gradient_checkpointing=False, **LORA)
        return model, tokenizer
    options = {}
    if four_bit:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(JOB["model"], dtype=dtype, **options)
    for module in model.modules():  # on a CPU, an evaluation would leave the 4-bit layers without a gradient
        module.support_avx512bf16_for_cpu = False
    if not full:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
    return model, transformers.AutoTokenizer.from_pretrained(JOB["model"])


class Clock(transformers.TrainerCallback):
    """The real tokens and the seconds of each step."""

    def __init__(self, model):
        self.steps, self.tokens, self.mark = [], 0, 0.0
        model.register_forward_pre_hook(self.count, with_kwargs=True)

    def count(self, model, args, inputs):
        if model.training:
            mask = inputs.get("attention_mask")
            self.tokens += inputs["input_ids"].numel() if mask is None else mask.sum()

    def on_epoch_begin(self, *args, **kwargs):
        self.mark = time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        tokens, self.tokens = int(self.tokens), 0
        if CUDA:
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.steps.append({"tokens": tokens, "seconds": now - self.mark})
        self.mark = now


def generator():
    """A function from prompts to greedy answers of NEW_TOKENS tokens, all in one batch."""
    if NAME == "ours":
        from finetune.model.forward import Forward
        from finetune.model.origin import find_model
        from finetune.model.saved import open_model
        from finetune.results.answers import Limits, answer_all
        from finetune.settings import Settings
        from finetune.training.job import BATCH_TOKENS

        device = torch.device("cuda" if CUDA else "cpu")
        model = open_model(find_model(Settings(model=JOB["model"])), device, JOB["precision"], compact=True)
        forward, limits = Forward(model, JOB["precision"]), Limits([UNUSED_TOKEN], NEW_TOKENS, None)
        return lambda prompts: answer_all(forward, prompts, limits, BATCH_TOKENS[device.type])
    dtype = torch.bfloat16 if JOB["precision"] == "bf16" else torch.float32
    if NAME == "unsloth":
        model, _ = unsloth.FastLanguageModel.from_pretrained(JOB["model"], dtype=dtype, load_in_4bit=False)
        unsloth.FastLanguageModel.for_inference(model)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(JOB["model"], dtype=dtype).to(
            "cuda" if CUDA else "cpu"
        )

    def generate(prompts):
        width = max(map(len, prompts))
        ids = torch.tensor([[UNUSED_TOKEN] * (width - len(each)) + each for each in prompts], device=model.device)
        ends = {"eos_token_id": UNUSED_TOKEN, "pad_token_id": UNUSED_TOKEN, "max_new_tokens": NEW_TOKENS}
        return model.generate(
            input_ids=ids, attention_mask=(ids != UNUSED_TOKEN).long(), do_sample=False, **ends
        ).tolist()

    return generate


def time_generation():
    prompts = [each["input_ids"][: each["labels"].count(-100)] for each in JOB["valid"]]
    generate, steps = generator(), []
    for _ in range(4):
        start = time.perf_counter()
        generate(prompts)
        steps.append({"tokens": NEW_TOKENS * len(prompts), "seconds": time.perf_counter() - start})
    return {"steps": steps, "eval_loss": math.nan, "eval_seconds": math.nan}


def time_training():
    model, tokenizer = load()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    micro_batch = JOB["batch_size"] if CUDA else JOB["peer_micro_batch"]
    arguments = {
        "output_dir": JOB["output"],
        "per_device_train_batch_size": micro_batch,
        "per_device_eval_batch_size": micro_batch,
        "gradient_accumulation_steps": JOB["batch_size"] // micro_batch,
        "train_sampling_strategy": "group_by_length",
        "num_train_epochs": 1,
        "learning_rate": JOB["learning_rate"],
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.01,
        "optim": JOB["optim"],
        "bf16": JOB["precision"] == "bf16",
        "use_cpu": not CUDA,
        "gradient_checkpointing": False,
        "eval_on_start": True,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "prediction_loss_only": True,
        "report_to": "none",
    }
    if "activation_checkpointing" in transformers.TrainingArguments.__dataclass_fields__:
        arguments["activation_checkpointing"] = arguments.pop("gradient_checkpointing")
    clock = Clock(model)
    parts = {
        "train_dataset": datasets.Dataset.from_list(JOB["train"]),
        "eval_dataset": datasets.Dataset.from_list(sorted(JOB["valid"], key=lambda each: len(each["input_ids"]))),
        "processing_class": tokenizer,
        "callbacks": [clock],
    }
    if NAME == "stock":
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        trainer = transformers.Trainer(model, transformers.TrainingArguments(**arguments), collator, **parts)
    else:
        import trl

        trainer = trl.SFTTrainer(model=model, args=trl.SFTConfig(max_length=JOB["max_length"], **arguments), **parts)
    trainer.train()
    evaluation = [each for each in trainer.state.log_history if "eval_loss" in each][-1]
    return {"steps": clock.steps, "eval_loss": evaluation["eval_loss"], "eval_seconds": evaluation["eval_runtime"]}


if __name__ == "__main__":
    result = time_generation() if JOB["generates"] else time_training()
    result["device_memory"] = torch.cuda.max_memory_allocated() if CUDA else None
    Path(JOB["output"], "result.json").write_text(json.dumps(result))
