"""What a run's model is asked at each evaluation: a few prompts to look at or, with --metric, all of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from finetune import terminal
from finetune.data.encoded import Encoded
from finetune.errors import InputError
from finetune.model import shards
from finetune.model.forward import Forward
from finetune.results import metrics, scoring
from finetune.results.answers import Answer, Limits, answer_all, text_after
from finetune.results.metrics import Metric, Question
from finetune.settings import MAX_NEW_TOKENS
from finetune.training import ranks
from finetune.training.job import TrainingJob

# The samples are the shortest of the first so many examples: they are the quickest to answer, and to read.
CANDIDATES = 32
LONGEST_OPENING = 64  # of a plain text, as its prompt
SHORTEST_SAMPLE = 4


@dataclass(frozen=True)
class Exam:
    job: TrainingJob
    metric: Metric | None
    questions: list[Question]
    samples: list[int]  # which of them are shown
    limits: Limits

    def answer(self, forward: Forward, max_batch_tokens: int) -> list[Answer]:
        """Each process with a whole model answers its share, and all get every answer."""
        prompts, count = [each.prompt for each in self.questions], ranks.count()
        if shards.is_sharded(forward.model):
            return shards.agreed(forward.model, answer_all(forward, prompts, self.limits, max_batch_tokens))
        rank = torch.distributed.get_rank() if count > 1 else 0
        hands = ranks.gather(answer_all(forward, prompts[rank::count], self.limits, max_batch_tokens))
        return [hands[place % count][place // count] for place in range(len(prompts))]

    def scores(self, answers: list[Answer]) -> dict[str, float]:
        if not self.metric:
            return {}
        scores = metrics.summarise([self._grade(*pair) for pair in zip(self.questions, answers, strict=True)])
        return {name: scores[name] for name in ("accuracy", "stopped")}

    def shown(self, answers: list[Answer]) -> list[dict[str, Any]]:
        """The samples, as JSON values."""
        tokenizer, valid, shown = self.job.tokenizer, self.job.data.valid, []
        for question, answer in ((self.questions[each], answers[each]) for each in self.samples):
            sample = {
                "example": question.example,
                "source": valid.part(valid.offsets[question.example]).source,
                "prompt": text_after(tokenizer, [], question.prompt),
                "reference": question.reference,
                "answer": text_after(tokenizer, question.prompt, answer.ids),
                "stopped": answer.stopped,
                "correct": self._grade(question, answer).correct if self.metric else None,
            }
            shown.append(sample)
        return shown

    def _grade(self, question: Question, answer: Answer) -> metrics.Graded:
        assert self.metric
        return metrics.grade(question, answer, self.job.tokenizer, self.metric)


def set_exam(job: TrainingJob) -> Exam:
    """Whatever would keep the validation or the test data from being scored is refused here, before any training."""
    settings, valid, stops = job.settings, job.data.valid, job.data.format.stop_token_ids
    metric = metrics.choose_metric(settings.metric, settings.pattern)
    if not metric and settings.best_by == "metric":
        raise InputError("--best-by metric needs a --metric", "add one, such as --metric exact")
    if metric and settings.train_on == "all":
        raise InputError(
            "--metric needs prompts to answer, and with --train-on all nothing marks where they end",
            "leave out one of the two; `finetune eval --train-on replies` can score the finished run",
        )
    if job.test:
        _check_test(job, metric)
    wanted = settings.samples if job.method.writes_text else 0
    if metric:
        questions = metrics.questions(valid, job.tokenizer, stops, metric)
    else:
        examples = range(min(len(valid), max(CANDIDATES, wanted)))
        questions = [_question(job, each, valid.part(valid.offsets[each + 1] - 1)) for each in examples]
    first = range(min(len(questions), max(CANDIDATES, wanted)))
    samples = sorted(first, key=lambda each: len(questions[each].prompt))[:wanted]
    if not metric:
        questions, samples = [questions[each] for each in samples], list(range(len(samples)))
    length = settings.max_new_tokens or (MAX_NEW_TOKENS if metric else sample_length(job))
    return Exam(job, metric, questions, samples, Limits(stops, length, job.context))


def sample_length(job: TrainingJob) -> int:
    """Three tokens for each step of a short run and few for further ones: on a GPU, three cost as much as a step."""
    in_all = min(3 * job.plan.steps, 80 + job.plan.steps // 4)
    return min(MAX_NEW_TOKENS, max(SHORTEST_SAMPLE, in_all // (len(job.plan.eval_steps()) + 1)))


def _question(job: TrainingJob, example: int, part: Encoded) -> Question:
    ids, stops = part.input_ids.tolist(), job.data.format.stop_token_ids
    start, reference = metrics.trained_texts(part, job.tokenizer, stops)[-1]
    if start == 1:  # every token is trained
        start = _opening(job.tokenizer, ids, by_line=job.data.format.kind != "chat")
        reference = text_after(job.tokenizer, ids[:start], [each for each in ids[start:] if each not in stops])
    return Question(example, ids[:start], reference, "")


def _opening(tokenizer: PreTrainedTokenizerBase, ids: list[int], by_line: bool) -> int:
    """The number of tokens in a text's first line, if it has several; else in its first half, to a whole character."""
    texts = {end: text_after(tokenizer, [], ids[:end]) for end in range(1, min(len(ids) - 1, LONGEST_OPENING + 1))}
    lines = (end for end, text in texts.items() if by_line and "\n" in text.lstrip())
    whole = [end for end, text in texts.items() if end <= len(ids) // 2 and not text.endswith("\ufffd")]
    return next(lines, max(whole, default=1))


def _check_test(job: TrainingJob, metric: Metric | None) -> None:
    assert job.test
    test, format = job.test.examples, job.data.format
    scoring.enforce_row_checks(job.test, job.settings, job.tokenizer, format, job.context)
    if metric:
        metrics.questions(test, job.tokenizer, format.stop_token_ids, metric)
    mine, *others = (each.table["key"].drop_null().to_numpy() for each in (test, job.data.train, job.data.valid))
    for name, keys in zip(("training", "validation"), others, strict=True):
        if repeated := int(np.isin(mine, keys).sum()):
            terminal.complain(
                "warning",
                f"the {name} data repeats {terminal.plural(repeated, 'row')} of --test, which flatters its scores\n"
                "  fix: take them out of one of the two",
            )
