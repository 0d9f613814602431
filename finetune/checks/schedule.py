"""Problems of the plan."""

from finetune.checks.finding import Problem, check
from finetune.job import Job
from finetune.terminal import plural


@check("warning")
def warmup_shortened(job: Job) -> Problem | None:
    """`--warmup` would take more than half of the run, which would then hardly reach its learning rate. It is
    shortened to half."""
    warmup, plan = job.settings.warmup, job.plan
    asked = int(warmup if warmup >= 1 else warmup * plan.steps)
    if asked <= plan.warmup_steps:
        return None
    message = (
        f"--warmup {warmup:g} is too long for a run of {plural(plan.steps, 'step')}, "
        f"and was shortened to {plural(plan.warmup_steps, 'step')}"
    )
    return Problem(1, message, "give it as a share of the run, such as --warmup 0.05, or train for longer")
