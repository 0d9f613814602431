"""Small tokenizers of each family, and short ways to write and encode examples."""

from functools import cache
from itertools import groupby

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from finetune.data.example import Example
from finetune.data.tokenize import Encoder, choose_format
from finetune.settings import Settings

CORPUS = [
    "Question: what is the answer? Answer: yes, the answer is there.\n\nAnother line, and the other one.",
    "hello there hello world 0 12 345 the theatre  then\n\n",
] * 3
FAMILIES = ["bytes", "bytes-with-space", "metaspace", "prepend"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def _trained(family):
    special = ["<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>"]
    if family.startswith("bytes"):
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=family != "bytes")
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # as SentencePiece: a space is ▁, and one goes before the text
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        if family == "prepend":
            backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
            backend.pre_tokenizer = pre_tokenizers.Split(Regex("▁*[^▁]+|▁+"), "isolated")
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
        alphabet = [*map(chr, range(33, 127)), "\n", "▁"]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return backend.to_str()


def build(family="bytes", around="$A", template=None, normalizer=None, **options):
    """`around` is what the tokenizer makes of a text, such as "<s> $A </s>"."""
    backend = Tokenizer.from_str(_trained(family))
    backend.post_processor = processors.TemplateProcessing(single=around, special_tokens=[("<s>", 0), ("</s>", 1)])
    if normalizer:
        backend.normalizer = normalizer
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named | options)


def text(content):
    return Example("data:1", "text", text=content)


def pair(prompt, completion, **fields):
    return Example("data:1", "pair", prompt=prompt, completion=completion, **fields)


def chat(*messages, tools=()):
    return Example("data:1", "chat", messages=messages, tools=tuple(tools))


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def encode(tokenizer, *examples, max_length=100_000, **settings):
    """The format, and then the outcome of each example."""
    settings = Settings(**settings)
    format = choose_format(tokenizer, settings, max_length, [], examples)
    return format, *Encoder(tokenizer, settings, format).encode(list(examples))


def trained_runs(outcome):
    """For each run of trained tokens, the ids before it and its own."""
    runs = []
    for part in outcome.parts:
        for trained, places in groupby(range(len(part.trained)), part.trained.__getitem__):
            if trained:
                places = list(places)
                runs.append((part.input_ids[: places[0]], part.input_ids[places[0] : places[-1] + 1]))
    return runs


def trained_texts(tokenizer, outcome):
    return [tokenizer.decode(ids) for _, ids in trained_runs(outcome)]


def flags(outcome):
    return {flag.name: flag.detail for flag in outcome.flags}
