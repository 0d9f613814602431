"""From settings to a job that is ready to train, without loading any weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune import terminal
from finetune.data.collate import shared_share
from finetune.data.plan import make_plan
from finetune.data.prepare import prepare, prepare_input
from finetune.data.prepared import PreparedInput
from finetune.data.sources import find_source
from finetune.data.tokenizer import load_tokenizer
from finetune.errors import InputError
from finetune.job import Job
from finetune.model.load import skeleton
from finetune.model.memory import Weights
from finetune.model.method import Method, choose_method
from finetune.model.origin import Origin, choose_max_length, find_model
from finetune.model.targets import check_targets
from finetune.settings import Settings
from finetune.training.arguments import check_arguments, default_optimizer, learning_rates
from finetune.training.batches import Dealt

# Beyond these, a larger micro-batch is hardly faster.
BATCH_TOKENS = {"cpu": 1792, "mps": 2048, "cuda": 32768}
# A shared prefix is computed again in each micro-batch, which should therefore be many times as long.
PREFIXES_IN_A_BUDGET = 12
# Below this share of the tokens, computing common prefixes once does not repay its overhead.
LEAST_SHARED = 0.08
SAMPLED_STEPS = 32
DIVERGING = "diverging-loss"  # for --allow


@dataclass(frozen=True)
class TrainingJob(Job):
    origin: Origin
    method: Method
    weights: Weights
    learning_rate: float
    shared: float  # the share of a step's tokens that repeat another example's start
    test: PreparedInput | None

    @property
    def shares_prefixes(self) -> bool:
        """It would pay; the probes say whether the model allows it."""
        return self.shared >= LEAST_SHARED

    def sources_of(self, step: int) -> list[str]:
        parts = self.data.train.parts_of(self.plan.examples_of(step))
        return list(dict.fromkeys(self.data.train.part(each).source for each in parts))


def make_job(settings: Settings) -> TrainingJob:
    check_arguments(settings)
    origin = find_model(settings)
    method = choose_method(settings, origin)
    model = skeleton(origin)
    if method.adapter and method.writes_text and not method.continues:
        check_targets(model, method.adapter)
    weights = Weights.of(model)

    if settings.tokenizer:
        tokenizer = load_tokenizer(str(Path(settings.tokenizer).expanduser()), None, settings)
    else:
        location = origin.having("tokenizer_config.json")
        tokenizer = load_tokenizer(location.name, location.revision, settings)
    context = origin.context(method.virtual_tokens)
    data = prepare(settings, tokenizer, choose_max_length(settings.max_length, context), origin.stop_ids())

    test = None
    if settings.test is not None:
        if find_source(settings.test, settings, "test").from_hub:
            raise InputError("--test cannot tell which split of a Hub data set is meant", "save that split as a file")
        test = prepare_input(settings.test, settings, tokenizer, data.format)

    plan = make_plan(settings, len(data.train))
    rate = settings.learning_rate or method.default_learning_rate
    gpu, cpu = (
        weights.floor(method, "bf16" if settings.precision == "auto" else settings.precision, settings.optim or optim)
        for optim in map(default_optimizer, ("cuda", "cpu"))
    )
    floor = terminal.size(gpu) + (f" on a GPU ({terminal.size(cpu)} on a CPU)" if cpu != gpu else "")
    facts = {
        "model": f"{settings.model}, {weights.total / 1e6:,.0f}M parameters, method {method.name}",
        "memory": f"at least {floor}, before activations",
    }
    steps = [plan.examples_of(step) for step in range(1, min(plan.steps, SAMPLED_STEPS) + 1)]
    saving = (
        0.0 if settings.plain else shared_share(data.train, steps, settings.max_batch_tokens or BATCH_TOKENS["cuda"])
    )
    if saving >= LEAST_SHARED:
        facts["prefixes"] = (
            f"{saving:.0%} of a step's tokens repeat the start of another example, and can be computed once"
        )
    rates = learning_rates(settings, plan, rate)
    return TrainingJob(
        settings, tokenizer, data, plan, rates, facts, context, origin, method, weights, rate, saving, test
    )


def first_budget(job: TrainingJob, device: str, precision: str) -> int:
    """Where the rehearsal starts from. The plain path takes each step as one batch, if that fits."""
    lengths = job.data.train.lengths
    if job.settings.max_batch_tokens or job.settings.plain:
        return job.settings.max_batch_tokens or job.settings.batch_size * int(lengths.max())
    prefix = int(job.shared * lengths.mean()) if job.shares_prefixes else 0
    budget = max(BATCH_TOKENS[device], PREFIXES_IN_A_BUDGET * prefix)
    # Full tuning in fp32 keeps the most for each token: half the budget saves a fifth of the memory, for 6% in speed.
    return budget // 2 if (device, precision) == ("cpu", "fp32") and not job.method.adapter else budget


def likely_layout(job: TrainingJob, chosen: dict[str, Any] | None) -> Dealt:
    """The one that a run has recorded, or else a guess."""
    if chosen:
        return Dealt(chosen["flat"], chosen["max_batch_tokens"], chosen["share"], processes=chosen["processes"])
    return Dealt(not job.settings.plain, first_budget(job, "cpu", job.settings.precision), job.shares_prefixes)
