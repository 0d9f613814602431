"""The job in a few labelled lines, the same in the terminal and on the page."""

import numpy as np

from finetune.data.prepared import Account, Input
from finetune.job import Job
from finetune.terminal import plural


def summary(job: Job) -> list[tuple[str, str]]:
    data = job.data
    lines = [*job.facts.items(), ("train", _input(data.train_input, len(data.train), "trained"))]
    if data.valid_input:
        lines.append(("valid", _input(data.valid_input, len(data.valid), "evaluated")))
    else:
        lines.append(("valid", f"{plural(len(data.valid), 'example')} held out"))
    if data.format.notes:
        lines.append(("format", "\n".join(data.format.notes)))
    return [*lines, ("lengths", _lengths(job)), ("steps", _steps(job))]


def _input(given: Input, examples: int, use: str) -> str:
    return (
        f"{given.name}, read as {given.columns}: {plural(examples, 'example')}\n"
        f"{_account(given.rows, 'row', use)}\n{_account(given.tokens, 'token', use)}"
    )


def _account(account: Account, noun: str, use: str) -> str:
    terms = [f"{account.kept:,} {use}"]
    if account.held_out:
        terms.append(f"{account.held_out:,} held out")
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in account.left_out.items() if count)
    terms.append(f"{sum(account.left_out.values()):,} left out" + (f" ({reasons})" if reasons else ""))
    return f"{plural(account.read, noun)} read = {' + '.join(terms)}"


def _lengths(job: Job) -> str:
    train = job.data.train
    shortest, median, longest = np.percentile(train.lengths, [0, 50, 100], method="lower")
    share = 1000 * train.trained_lengths.sum() // train.lengths.sum() / 10
    return (
        f"{shortest:,} to {longest:,} tokens, median {median:,}, limit {job.data.format.max_length:,}; "
        f"the loss is on {share:g}% of all tokens"
    )


def _steps(job: Job) -> str:
    plan = job.plan
    epochs = f"{plan.epochs:,.2f}".rstrip("0").rstrip(".") if plan.epochs >= 0.1 else f"{plan.epochs:.2g}"
    warmup = f"after {plural(plan.warmup_steps, 'warm-up step')}" if plan.warmup_steps else "with no warm-up"
    return (
        f"{plural(plan.steps, 'step')} of {plural(min(plan.batch_size, plan.examples), 'example')}, "
        f"{epochs} epoch{'' if epochs == '1' else 's'}; learning rate {max(job.learning_rates):.3g} {warmup}"
    )
