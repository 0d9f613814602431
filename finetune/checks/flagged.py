"""Problems that were noticed row by row, while the data was read and tokenized."""

from finetune.checks.finding import ROWS_KEPT, Problem, check, counted, row
from finetune.job import Job


def _flagged(job: Job, name: str, one: str, many: str, fix: str, chosen: bool = False) -> Problem | None:
    flagged = job.data.flags.get(name)
    if not flagged:
        return None
    rows = [
        row(flag.source, flag.detail or (f"{flag.tokens:,} tokens" if flag.tokens else ""))
        for flag in flagged.first[:ROWS_KEPT]
    ]
    return Problem(flagged.count, counted(flagged.count, one, many), fix, rows, chosen)


def _unusable(job: Job, name: str, one: str, many: str, fix: str) -> Problem | None:
    """These rows are never trained on. What the user decides is whether to go on without them."""
    if job.settings.skip_bad_rows or name in job.settings.allow:
        return _flagged(job, name, f"{one}, and is left out", f"{many}, and are left out", fix, chosen=True)
    return _flagged(job, name, one, many, f"{fix}; --skip-bad-rows leaves them out")


def _length_that_fits(job: Job, name: str) -> str:
    longest, context = job.data.flags[name].most_tokens, job.context
    if context and job.data.format.max_length <= context < longest:
        return f"shorten them, as the longest has {longest:,} tokens and the model takes {context:,}"
    return f"--max-length {longest} keeps them whole"


@check("error")
def bad_row(job: Job) -> Problem | None:
    """A row cannot be read as an example: broken JSON, a missing column, a null or empty answer, an unknown
    role, a conversation with no assistant turn, or a row over a size limit. A note with `--skip-bad-rows`."""
    return _unusable(job, "bad-row", "row cannot be used", "rows cannot be used", "mend these rows")


@check("error")
def template_error(job: Job) -> Problem | None:
    """The chat template raises an error on a conversation, or renders no turn that can be trained. Many templates
    insist that user and assistant turns alternate. A note with `--skip-bad-rows`."""
    what = "refused by the chat template"
    fix = "mend these rows, or give another template with --chat-template FILE"
    return _unusable(job, "template-error", f"row is {what}", f"rows are {what}", fix)


@check("error")
def dropped_by_template(job: Job) -> Problem | None:
    """The chat template leaves out some of a row's text, such as its system message, reasoning or tools, so the
    model would never see it. A note with `--skip-bad-rows`."""
    what = "text that the chat template drops"
    fix = "use a model or --chat-template that renders it"
    return _unusable(job, "dropped-by-template", f"row has {what}", f"rows have {what}", fix)


@check("error")
def lost_text(job: Job) -> Problem | None:
    """The tokenizer drops characters, or turns them into its unknown token. A note with `--skip-bad-rows`."""
    what = "text that the tokenizer cannot represent"
    fix = "use a model whose tokenizer covers this text, or replace those characters"
    return _unusable(job, "lost-text", f"row has {what}", f"rows have {what}", fix)


@check("error")
def nothing_to_train(job: Job) -> Problem | None:
    """An example has no trained token, as when `--overflow truncate` cuts off its whole answer. A note with
    `--skip-bad-rows`."""
    fix = "raise --max-length" if job.settings.overflow == "truncate" else "give them text to learn"
    return _unusable(job, "nothing-to-train", "row has no token to train on", "rows have no token to train on", fix)


@check("error")
def too_long(job: Job) -> Problem | None:
    """An example has more tokens than `--max-length`, and cutting it would lose its answer. The fix names the
    length that fits. A note with `--overflow drop`."""
    if "too-long" not in job.data.flags:
        return None
    what, fix = f"longer than --max-length {job.data.format.max_length}", _length_that_fits(job, "too-long")
    if job.settings.overflow == "drop" or "too-long" in job.settings.allow:
        one, many = f"example is {what}, and is left out", f"examples are {what}, and are left out"
        return _flagged(job, "too-long", one, many, fix, chosen=True)
    loss = "end" if job.data.format.kind == "text" else "answer"
    one, many = f"example is {what} and would lose its {loss}", f"examples are {what} and would lose their {loss}s"
    return _flagged(job, "too-long", one, many, f"{fix}; --overflow drop leaves them out")


@check("note")
def truncated(job: Job) -> Problem | None:
    """`--overflow truncate` cut the end off an example. No stop token is added at the cut."""
    if "truncated" not in job.data.flags:
        return None
    what = f"cut at --max-length {job.data.format.max_length}"
    return _flagged(job, "truncated", f"example is {what}", f"examples are {what}", _length_that_fits(job, "truncated"))


@check("warning")
def normalised_text(job: Job) -> Problem | None:
    """The tokenizer rewrites the text (its Unicode form, case or spaces), so the model learns the rewritten form."""
    what = "text that the tokenizer rewrites"
    fix = "if the difference matters, use a model with another tokenizer"
    return _flagged(job, "normalised-text", f"row has {what}", f"rows have {what}", fix)


@check("warning")
def prompt_ends_in_space(job: Job) -> Problem | None:
    """A prompt outside a chat template ends in a space. Most tokenizers join a space to the word after it, so the
    answer starts with a token that the model has seldom seen there."""
    what = "in a space, which belongs to the answer's first token"
    fix = "move the space from the end of the prompt to the start of the completion"
    return _flagged(job, "prompt-ends-in-space", f"prompt ends {what}", f"prompts end {what}", fix)


@check("warning")
def control_token(job: Job) -> Problem | None:
    """The text spells out one of this tokenizer's control tokens, such as `<|im_end|>` inside a message."""
    what = "the text of a control token"
    fix = "take it out of the text: the tokens that start and end an example are added for you"
    return _flagged(job, "control-token", f"row holds {what}", f"rows hold {what}", fix)


@check("warning")
def weight_ignored(job: Job) -> Problem | None:
    """A reply has `weight: 0`, but `--train-on all` trains every token, so the model learns that reply too."""
    what = "a reply of weight 0, which --train-on all trains anyway"
    fix = "leave out --train-on all, or take those replies out of the data"
    return _flagged(job, "weight-ignored", f"row has {what}", f"rows have {what}", fix)


@check("note")
def untrained_greeting(job: Job) -> Problem | None:
    """A conversation opens with an assistant message. It answers nothing, so it is context and is not trained."""
    what = "with an assistant message, which is context and is not trained"
    fix = "to train it, put a system or user message before it"
    return _flagged(job, "untrained-greeting", f"conversation opens {what}", f"conversations open {what}", fix)


@check("note")
def unused_messages(job: Job) -> Problem | None:
    """A conversation goes on after its last trained reply. Those messages can teach nothing, and are left out."""
    what = "messages after the last trained reply, which are left out"
    fix = "add the reply that is missing; --train-on all trains every message"
    return _flagged(job, "unused-messages", f"conversation has {what}", f"conversations have {what}", fix)


@check("warning")
def unused_column(job: Job) -> Problem | None:
    """A column that answers usually depend on is not used, and its text is not in the prompt either: `context`,
    `passage`, `input`, `choices` or `options` beside a pair, or a prompt beside `text`. The model would learn to answer
    without it. Not reported when `--prompt` or `--completion` says which columns to use."""
    what = "a column that the answer may depend on, and that the model will not see"
    fix = "name all the columns to use, as in --prompt '{context}\\n{question}\\n'"
    return _flagged(job, "unused-column", f"row has {what}", f"rows have {what}", fix)
