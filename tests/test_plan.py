"""Properties of the plan and the collator."""

import numpy as np
import pyarrow as pa
import tiny
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune.data.collate import Layout, place_step, read_back
from finetune.data.encoded import Encoded, EncodedSet
from finetune.data.plan import make_plan
from finetune.settings import Settings
from finetune.training.batches import Collator, Dealt, EvalBatches, TrainBatches, step_totals, survey

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
lengths = st.lists(st.integers(2, 90), min_size=1, max_size=30)
budgets = st.integers(1, 300)
boundaries = st.sampled_from([0, 5])
layouts = st.builds(Dealt, st.booleans(), budgets, boundary=boundaries) | st.builds(
    Dealt, st.just(True), budgets, st.just(True), boundaries
)
conversations = st.lists(st.lists(st.integers(2, 60), min_size=1, max_size=3), min_size=1, max_size=20)


def encoded_set(examples):
    parts = tiny.related([length for each in examples for length in each])
    columns = {
        "source": [f"rows:{line}" for line, each in enumerate(examples) for _ in each],
        "part": [number for each in examples for number in range(len(each))],
        "starts_example": [number == 0 for each in examples for number in range(len(each))],
        "input_ids": [each.input_ids for each in parts],
        "trained": [each.trained.tolist() for each in parts],
        "length": [len(each) for each in parts],
        "trained_length": [int(each.trained.sum()) for each in parts],
    }
    return EncodedSet(Dataset(pa.table(columns)))


def contents(sequences):
    return sorted((ids.tolist(), labels.tolist()) for ids, labels in sequences)


@seeded
@given(st.integers(1, 200), st.integers(1, 40), st.integers(0, 2**32 - 1))
def test_each_epoch_has_every_example_once(examples, batch_size, seed):
    plan = make_plan(Settings(batch_size=batch_size, seed=seed), examples)
    steps = [plan.examples_of(step) for step in range(1, plan.steps + 1)]
    assert all(0 < len(each) <= batch_size for each in steps)
    assert (np.sort(np.concatenate(steps).reshape(3, examples)) == np.arange(examples)).all()


def test_the_order_depends_on_seed_and_epoch_and_never_changes():
    plan = make_plan(Settings(batch_size=4), 10)
    assert [plan.examples_of(step).tolist() for step in (1, 4)] == [[5, 0, 6, 4], [3, 1, 2, 9]]
    assert make_plan(Settings(batch_size=4, seed=1), 10).examples_of(1).tolist() != [5, 0, 6, 4]


@seeded
@given(st.integers(1, 10**6), st.integers(1, 60_000), st.sampled_from([0, 0.01, 0.99, 1, 10**6]))
def test_a_run_ends_with_an_evaluation_and_outlasts_its_warm_up(examples, steps, warmup):
    plan = make_plan(Settings(max_steps=steps, warmup=warmup), examples)
    due = plan.eval_steps()
    assert due[-1] == steps > plan.warmup_steps
    assert set(range(plan.steps_per_epoch, steps, plan.steps_per_epoch)) <= set(due)
    assert steps <= 1000 or len(due) >= 10


def test_fractions_of_epochs_and_of_the_run_are_not_rounded_up_by_float_error():
    plan = make_plan(Settings(batch_size=1, epochs=0.07, warmup=0.07), 10_000)
    assert (plan.steps, plan.warmup_steps) == (700, 49)


@seeded
@given(lengths, layouts)
def test_cutting_keeps_every_sequence_and_the_budget(sizes, layout):
    data = encoded_set([sizes])
    groups = layout.cut(data, np.arange(len(sizes)))
    assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
    for group in groups:
        size, batch = layout.size(data, group), layout.collate([*map(data.part, group)])
        assert (size.shape, size.tokens) == (batch["input_ids"].shape, batch["segments"][:, 1].sum())
        assert len(group) == 1 or (size.tokens if layout.flat else size.positions) <= layout.max_tokens


@seeded
@given(lengths, layouts)
def test_the_places_in_a_preview_rebuild_the_tensors(sizes, layout):
    data, examples = encoded_set([[each] for each in sizes]), np.arange(len(sizes))
    batches = [layout.collate([*map(data.part, group)])["input_ids"] for group in layout.cut(data, examples)]
    rebuilt = [np.zeros(each.shape, int) for each in batches]
    for each in place_step(data, examples, layout):
        own = each.input_ids[each.shared :]
        rebuilt[each.micro_batch][each.row, each.start : each.start + len(own)] += own
    assert [each.tolist() for each in rebuilt] == [each.tolist() for each in batches]


def test_a_shared_prompt_and_a_repeated_history_are_laid_down_once():
    prompt, turn = [*range(100, 140)], [*range(200, 220)]
    rows = [prompt + [1, 2], prompt + turn + [3], prompt + turn + [4, 5], prompt + turn, [7, 8]]
    parts = [Encoded("", 0, np.array(each), np.arange(len(each)) > 0) for each in rows]
    assert Layout(True, 0, share=True).collate(parts)["segments"][:, 1].sum() == 40 + 20 + 2 + 1 + 2 + 2


@seeded
@given(lengths, layouts)
def test_a_batch_reads_back_as_its_sequences(sizes, layout):
    parts = tiny.related(sizes)
    batch = layout.collate(parts)
    assert contents(read_back(batch)) == contents((each.input_ids, each.labels) for each in parts)
    before = [at - 1 for each in parts for at in np.flatnonzero(each.trained)]
    assert batch["position_ids"].view(-1)[batch["target_positions"]].tolist() == before
    tokens = [each.input_ids[at - 1] for each in parts for at in np.flatnonzero(each.trained)]
    assert batch["input_ids"].view(-1)[batch["target_positions"]].tolist() == tokens


@seeded
@given(conversations, layouts, st.integers(1, 8))
def test_the_trainer_gets_each_step_of_the_plan_whatever_the_layout(examples, layout, batch_size):
    data = encoded_set(examples)
    plan = make_plan(Settings(batch_size=batch_size, epochs=2), len(data))
    count = survey(data, plan, layout).accumulation
    dataset, dealt = TrainBatches(data, plan, layout, count), []
    for epoch in range(2):
        dataset.set_epoch(epoch)
        dealt += [read_back(Collator(layout)([dataset[index]])) for index in range(len(dataset))]
    for step, tokens in enumerate(step_totals(data, plan, data.lengths), 1):
        placed = place_step(data, plan.examples_of(step), Layout(True, 10**6))
        trained = [each for batch in dealt[(step - 1) * count : step * count] for each in batch]
        assert contents(trained) == contents((each.input_ids, each.labels) for each in placed)
        assert [each.source for each in placed] == [f"rows:{at}" for at in plan.examples_of(step) for _ in examples[at]]
        assert tokens == sum(len(ids) for ids, _ in trained)
    evaluated = EvalBatches(data, layout)
    assert sum(len(evaluated[index]) for index in range(len(evaluated))) == len(data.lengths)
