"""A job: everything that is settled before any weights are loaded."""

from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from finetune.data.plan import Plan
from finetune.data.prepared import Prepared
from finetune.settings import Settings


@dataclass(frozen=True)
class Job:
    """What the checks and the previews read."""

    settings: Settings
    tokenizer: PreTrainedTokenizerBase
    data: Prepared
    plan: Plan
    learning_rates: list[float]  # of every step, from the scheduler that training uses
    facts: dict[str, str]  # lines for the summary, by label: the model, the memory floor
    context: int | None  # the most tokens that the model can take, if it has a limit
