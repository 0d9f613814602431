"""Prove each shortcut on the loaded model and device, or do without it.

A shortcut must give the plain path's losses and gradient on a few short sequences. The tolerance is the plain
path's own rounding: how far it moves when its embeddings are nudged by one unit of the working precision.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from finetune.data.collate import places
from finetune.data.encoded import Encoded
from finetune.data.prefixes import LEAST_SAVING
from finetune.errors import InputError, first_line
from finetune.model import shards
from finetune.model.attention import Kernel
from finetune.model.compile import blocks
from finetune.model.forward import Forward, Model
from finetune.model.hardware import DTYPES, is_out_of_memory
from finetune.model.load import in_fp32
from finetune.model.lora import fusing_error, plain_lora_layers
from finetune.model.loss import ChunkedLoss
from finetune.model.norms import rms_norms

ROUNDINGS_ALLOWED = 4
# Mixed precision may cost this share of the gradient before it counts as broken for the model.
MOST_PRECISION_ERROR = 0.5
LENGTHS = (9, 29, 26)
UNTRAINED_TAIL = 3
# Why a shortcut was not even tried.
UNASKED = PLAIN, IN_FP32, LITTLE_SHARED, SHORT_RUN, NOT_WANTED = (
    "--plain was given",
    "the precision is fp32",
    "the examples share too little",
    "the run is too short to repay it",
    "the run has done without it, or --compile false was given",
)
TURNED_OFF: dict[str, dict[str, Any]] = {
    "chunked_head": {"objective": None, "share": False},
    "flat_rows": {"kernel": None, "share": False},
    "shared_prefixes": {"share": False},
    "fused_lora": {"fuse_lora": False},
    "lean_norms": {"norms": {}},
}


class Declined(Exception):
    """Why a shortcut is not used."""


@dataclass(frozen=True)
class Reading:
    losses: Tensor
    gradient: Tensor  # a projection of it: a copy of the whole would not fit beside a large model
    from_the_future: float  # the share of the inputs' gradient that is on tokens after the last target
    from_a_neighbour: float  # and on a sequence with no targets
    without_gradient: list[str]

    def distances(self, other: "Reading") -> np.ndarray:
        pairs = ((self.losses, other.losses), (self.gradient, other.gradient))
        return np.array([float((mine - theirs).norm() / theirs.norm().clamp(min=1e-30)) for mine, theirs in pairs])

    @property
    def finite(self) -> bool:
        return bool(self.losses.isfinite().all() and self.gradient.isfinite().all())


def probe_sequences(parts: list[Encoded], max_length: int) -> list[Encoded]:
    """Of the user's own tokens. The first has no targets; the others begin alike, and the last has none in its tail."""
    ids = [np.resize(parts[at % len(parts)].input_ids[-n:], n).astype(np.int32) for at, n in enumerate(LENGTHS)]
    ids[2][:LEAST_SAVING] = ids[1][:LEAST_SAVING]
    ids[0][0] = ids[1][0] == 0  # so that it shares nothing
    ids = [each[:max_length] for each in ids]
    trained = [np.arange(len(each)) > 0 for each in ids]
    trained[0][:] = trained[2][max(2, len(ids[2]) - UNTRAINED_TAIL) :] = False
    return [Encoded("a probe", 0, *each) for each in zip(ids, trained, strict=True)]


def read(forward: Forward, sequences: list[Encoded], nudge: float = 0.0) -> Reading:
    model = forward.model
    batch = forward.layout().collate(sequences)
    taps: list[Tensor] = []

    def tap(_: nn.Module, __: object, embeddings: Tensor) -> Tensor:
        if embeddings.shape[:2] != batch["input_ids"].shape:
            return embeddings
        taps.append(torch.zeros_like(embeddings, requires_grad=True))
        return embeddings * (1 + nudge * _signs(embeddings.numel(), embeddings).view_as(embeddings)) + taps[-1]

    model.eval()
    try:
        tapped = model.get_input_embeddings().register_forward_hook(tap)
        with tapped, shards.on_trial(model), forward.active(), _without_balancing(model):
            total, losses = forward(batch)
            (total / len(losses)).backward()
        trainable = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
        projected = [_project(shards.whole(each)) for each in trainable.values() if each is not None]
        gradient = torch.cat(projected) if projected else torch.zeros(1)
    finally:
        model.zero_grad()
    assert taps[0].grad is not None
    pull = taps[0].grad.flatten(0, 1).float().norm(dim=1).cpu()
    first, *_, last = (places(batch["segments"], end) for end, _ in batch["sequences"])
    future = last[np.flatnonzero(sequences[-1].trained)[-1] :]
    from_the_future, from_a_neighbour = (float(pull[each].sum() / pull.sum()) for each in (future, first))
    missing = [name for name, each in trainable.items() if each is None]
    losses = torch.cat([losses, total.detach().view(1) / len(losses)])
    return shards.agreed(model, Reading(losses.cpu(), gradient.cpu(), from_the_future, from_a_neighbour, missing))


@contextmanager
def _without_balancing(model: Model) -> Iterator[None]:
    """A mixture of experts' balancing loss ties every token to every other, and depends on the batching."""
    config = model.config.get_text_config()
    if balanced := getattr(config, "output_router_logits", False):
        config.output_router_logits = False
    try:
        yield
    finally:
        if balanced:
            config.output_router_logits = True


def _signs(count: int, like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (torch.randint(2, (count,), generator=generator) * 2 - 1).to(like)


def _project(gradient: Tensor) -> Tensor:
    rows = gradient.reshape(-1, gradient.shape[-1] if gradient.ndim > 1 else 1).float()
    return rows @ _signs(rows.shape[1], rows)


class Reference:
    """The plain path in one precision, to hold shortcuts against."""

    def __init__(self, model: Model, precision: str, sequences: list[Encoded], fuse_lora: bool) -> None:
        self.plain, self.sequences = Forward(model, precision, fuse_lora=fuse_lora), sequences
        self.reading = read(self.plain, sequences)
        self._tolerance: np.ndarray | None = None

    def require(self, candidate: Forward) -> None:
        precision = self.plain.precision
        reading = read(replace(candidate, precision=precision), self.sequences)
        if reading.from_a_neighbour > self.reading.from_a_neighbour:
            raise Declined("packed examples see each other in this model")
        distances = reading.distances(self.reading)
        unit = torch.finfo(DTYPES[precision]).eps
        if (distances <= ROUNDINGS_ALLOWED * unit).all():
            return
        if self._tolerance is None:
            rounding = read(self.plain, self.sequences, nudge=unit).distances(self.reading)
            self._tolerance = ROUNDINGS_ALLOWED * (rounding + unit)
        if not (distances <= self._tolerance).all():
            raise Declined(
                f"in {precision} the losses differ from the plain path's by {distances[0]:.1e} and the gradient by "
                f"{distances[1]:.1e}, where rounding explains {self._tolerance[0]:.1e} and {self._tolerance[1]:.1e}"
            )


def measure_head(model: Model) -> ChunkedLoss:
    """Find what the model does to its head's output, by giving it a tiny and a huge value in its place."""
    head, tiny, huge = model.get_output_embeddings(), 2.0**-12, 2.0**20

    def substitute(_: nn.Module, __: object, logits: Tensor) -> Tensor:
        known = torch.full_like(logits, tiny, dtype=torch.float32)
        known[..., 1] = huge
        return known

    with torch.no_grad(), shards.on_trial(model), head.register_forward_hook(substitute):
        tokens = torch.ones((1, 2), dtype=torch.long, device=model.device)
        logits = Forward(model).own(input_ids=tokens, attention_mask=tokens, use_cache=False).logits[0, -1]
    scale, top = float(logits[0]) / tiny, float(logits[1])
    return ChunkedLoss(head, len(logits), scale, top if top < scale * huge / 2 else None)


def _kernels(model: Model) -> list[Kernel]:
    config = model.config.get_text_config()
    if not model.is_backend_compatible():
        raise Declined("this model's attention cannot be replaced")
    # These begin to matter thousands of tokens into a row, where no probe reaches.
    if any(getattr(config, each, None) for each in ("attention_chunk_size", "attn_temperature_tuning", "index_topk")):
        raise Declined("this model's attention depends on a token's place in the row")
    return ["varlen", "segments"] if model.device.type == "cuda" else ["segments"]


def attempt(action: Callable[[], None], may_not_fit: bool = False) -> str | None:
    """None if it works, else the reason. A failure only means doing without it, but no run fits where a probe won't."""
    try:
        action()
    except Declined as reason:
        return str(reason)
    except Exception as error:
        if is_out_of_memory(error) and not may_not_fit:
            raise
        return f"it failed on this model ({type(error).__name__}: {first_line(error)})"
    return None


def _references(
    model: Model, precision: str, sequences: list[Encoded], fuse_lora: bool
) -> tuple[list[Reference], str | None]:
    """The working precision's reference comes last. Also why that is fp32, if mixed precision was wanted."""
    is_fp32 = all(each.dtype not in (torch.float16, torch.bfloat16) for each in model.parameters())
    # fp32 is the sharper test: its rounding hides next to nothing.
    references = [Reference(model, "fp32", sequences, fuse_lora)] if is_fp32 else []
    if precision == "fp32":
        return references, None

    def add_mixed() -> None:
        mixed = Reference(model, precision, sequences, fuse_lora)
        if not mixed.reading.finite:
            raise Declined(f"the loss or gradient of this model is not finite in {precision}")
        if references and (error := mixed.reading.distances(references[0].reading).max()) > MOST_PRECISION_ERROR:
            raise Declined(f"in {precision} the gradient of this model is off by {error:.0%}")
        references.append(mixed)

    reason = attempt(add_mixed)
    if not references and shards.is_sharded(model):  # FSDP2 keeps the precision of its first pass
        raise InputError(f"{precision} cannot be used: {reason}", "use --precision fp32")
    return references or [Reference(in_fp32(model), "fp32", sequences, fuse_lora)], reason


def _require_fused(forward: Forward, layers: list[Any]) -> None:
    """One layer of each kind, and not the whole model: in 16 bits PEFT's own sum rounds part of a young adapter
    away in every layer, which adds up to more than a reference may be off by."""
    tolerance = max(1e-5, ROUNDINGS_ALLOWED * torch.finfo(DTYPES[forward.precision]).eps)
    for layer in {(type(each.base_layer), each.base_layer.bias is None): each for each in layers}.values():
        with forward.autocast(), shards.whole_layer(forward.model, layer):
            if not (error := shards.agreed(forward.model, fusing_error(layer))) <= tolerance:
                raise Declined(f"a layer differs from PEFT's by {error:.1e}, where rounding explains {tolerance:.1e}")


def _check_the_model(reference: Reference) -> None:
    if not reference.reading.finite:
        raise InputError("the model's loss or gradient is not finite before any training", "check its weights")
    if reference.reading.from_the_future > max(1e-5, torch.finfo(DTYPES[reference.plain.precision]).eps):
        raise InputError(
            "this model lets a token see the tokens after it, so it would learn to copy the answer",
            "give --model a causal (decoder-only) language model",
        )


@dataclass(frozen=True)
class Probed:
    forward: Forward
    declined: dict[str, str | None]  # by shortcut: None if it is on, else why not
    without_gradient: list[str]

    def without(self, verdicts: list[dict[str, str | None]]) -> "Probed":
        """Do without each shortcut that one of these declines: another process, or the run so far."""
        declined = {key: next(filter(None, (each.get(key) for each in verdicts)), None) for key in self.declined}
        forward = self.forward
        for key, changes in TURNED_OFF.items():
            forward = replace(forward, **changes) if declined.get(key) else forward
        if declined["mixed_precision"] and forward.precision != "fp32":
            forward = replace(forward, model=in_fp32(forward.model), precision="fp32")
        return replace(self, forward=forward, declined=declined)


def probe(model: Model, precision: str, sequences: list[Encoded], plain: bool = False, share: bool = False) -> Probed:
    """The fastest forward that gives the plain path's result. `share`: the data has prefixes worth sharing."""
    lora = plain_lora_layers(model)
    unfused = PLAIN if plain else attempt(partial(_require_fused, Forward(model, precision), lora))
    references, imprecise = _references(model, precision, sequences, fuse_lora=bool(lora) and not unfused)
    _check_the_model(references[0])
    best = references[-1].plain

    def adopt(**changes: Any) -> None:
        nonlocal best
        candidate = replace(best, **changes)
        if candidate.share and not (candidate.kernel and candidate.objective):
            raise Declined("it takes flat rows and the chunked head")
        for reference in references:
            reference.require(candidate)
        best = candidate

    def adopt_flat_rows() -> None:
        *faster, last = _kernels(model)
        if all(attempt(partial(adopt, kernel=each)) for each in faster):
            adopt(kernel=last)

    trials: dict[str, Callable[[], None]] = {
        "chunked_head": lambda: adopt(objective=measure_head(model)),
        "flat_rows": adopt_flat_rows,
        "shared_prefixes": partial(adopt, share=True),
    }
    # In fp16, a norm's output could overflow where it does not go into a product.
    if norms := rms_norms(model) if best.precision != "fp16" else {}:
        trials["lean_norms"] = partial(adopt, norms=norms)

    def adopt_all() -> None:
        adopt(kernel=_kernels(model)[0], objective=measure_head(model), share=share, norms=norms)

    declined: dict[str, str | None] = dict.fromkeys(trials, PLAIN if plain else None)
    # Most models take them all, and one trial is quicker than one for each.
    if not plain and attempt(adopt_all):
        declined = {name: attempt(trial) for name, trial in trials.items() if share or name != "shared_prefixes"}
    if not plain and not share:
        declined["shared_prefixes"] = LITTLE_SHARED
    declined |= {"fused_lora": unfused} if lora else {}
    declined["mixed_precision"] = imprecise or (IN_FP32 if best.precision == "fp32" else None)
    return Probed(best, declined, references[0].reading.without_gradient)


def require_compiled(forward: Forward, sequences: list[Encoded]) -> None:
    """Apart from `probe`, as it takes a minute, and only the rehearsal knows whether the run can repay that."""
    if shards.is_sharded(forward.model):
        raise Declined("the model is sharded")
    if not blocks(forward.model):
        raise Declined("this model has no repeated blocks that Transformers marks")
    Reference(forward.model, forward.precision, sequences, forward.fuse_lora).require(replace(forward, compiled=True))
