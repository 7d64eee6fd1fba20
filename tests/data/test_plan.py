from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runner.base.moments import deviation, merge_moments, moments_of
from runner.config.training import Training
from runner.data.plan import BatchPlan, Cursor, SourceInfo
from runner.data.splitter import BatchSplitter

sizes_lists = st.lists(st.integers(1, 30), min_size=1, max_size=40).map(np.array)


def plan_of(sizes, weights=None, **training):
    return BatchPlan({"": SourceInfo(sizes=np.asarray(sizes), weights=weights)}, Training(**training), seed=3)


@given(sizes_lists, st.integers(1, 9), st.none() | st.integers(1, 60))
def test_each_epoch_holds_each_sample_once(sizes, batch_size, budget):
    plan = plan_of(sizes, batch_size=batch_size, batch_tokens=budget, epochs=3)
    seen, epochs = [], 0
    for _, ids, cursor in plan.batches(Cursor(), plan.length()):
        assert len(ids) <= batch_size if budget is None else len(ids) == 1 or sizes[ids].sum() <= budget
        seen += ids.tolist()
        if cursor.ends_epoch:
            assert sorted(seen) == list(range(len(sizes)))
            seen, epochs = [], epochs + 1
    assert (epochs, seen, cursor.tokens) == (3, [], 3 * sizes.sum())


@given(sizes_lists, st.integers(1, 9), st.integers(0, 20))
def test_a_fresh_plan_continues_from_a_cursor(sizes, batch_size, stop):
    batches = list(plan_of(sizes, batch_size=batch_size).batches(Cursor(), 25))
    later = plan_of(sizes, batch_size=batch_size).batches(batches[stop][2], 25)
    assert [ids.tolist() for _, ids, _ in later] == [ids.tolist() for _, ids, _ in batches[stop + 1 :]]


@given(sizes_lists, st.integers(1, 9), st.integers(1, 100))
def test_a_length_in_samples_ends_with_the_batch_that_reaches_it(sizes, batch_size, samples):
    plan = plan_of(sizes, batch_size=batch_size, samples=samples)
    assert plan.length() == plan.advance(Cursor(), "samples", samples).step


def test_epochs_are_shuffled_anew():
    first, second = (ids.tolist() for _, ids, _ in plan_of([1] * 20, batch_size=20).batches(Cursor(), 2))
    assert first != second != sorted(second)


def test_ramp_up():
    plan = plan_of([1] * 1000, batch_size=16, rampup={"start": 4, "increment": 4, "samples": 48}, samples=72)
    assert [len(ids) for _, ids, _ in plan.batches(Cursor(), plan.length())] == [4, 4, 4, 4, 8, 8, 12, 12, 16]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30).filter(any).map(np.array))
def test_weighted_samples_come_as_often_as_they_are_due(weights):
    _, ids, _ = plan_of(np.ones(len(weights), int), weights, batch_size=len(weights)).next(Cursor())
    counts = np.bincount(ids, minlength=len(weights))
    assert (abs(counts - len(weights) * weights / weights.sum()) < 1 + 1e-9).all()
    assert not counts[weights == 0].any()


def mixed(mode, steps):
    supplies = {
        "a": SourceInfo(sizes=np.ones(6), ratio=3, batch_size=1),
        "b": SourceInfo(sizes=np.ones(12), batch_size=2),
    }
    return "".join(name for name, _, _ in BatchPlan(supplies, Training(), 0, mode).batches(Cursor(), steps))


def test_mixing():
    assert mixed("ratio", 16) == "aaab" * 4
    assert mixed("once", 24) == "aaabaaabbbbb" * 2
    assert abs(Counter(mixed("random", 4000))["a"] - 3000) < 100


@given(
    sizes_lists,
    st.integers(1, 5),
    st.none() | st.integers(1, 4),
    st.none() | st.integers(1, 50),
    st.booleans(),
)
def test_a_cut_holds_each_sample_once_and_keeps_its_limits(sizes, ranks, most, budget, balance):
    layout = BatchSplitter(num_ranks=ranks, micro_batch_size=most, micro_batch_tokens=budget, balance=balance)
    cut = layout.cut(sizes, sizes)
    assert (len(cut), len({len(pieces) for pieces in cut})) == (ranks, 1)
    pieces = [piece for pieces in cut for piece in pieces]
    assert sorted(place for piece in pieces for place in piece) == list(range(len(sizes)))
    for piece in pieces:
        assert most is None or len(piece) <= most
        assert budget is None or len(piece) <= 1 or sizes[piece].sum() <= budget


def test_balancing_is_longest_first_into_one_bin_a_rank():
    lengths = np.array([3, 9, 4, 1, 7, 2, 8, 5])
    cut = BatchSplitter(num_ranks=2, balance=True).cut(lengths, lengths**2)
    assert [lengths[pieces[0]].tolist() for pieces in cut] == [[9, 5, 4, 2], [8, 7, 3, 1]]


def test_balancing_evens_out_log_normal_sizes():
    costs = np.random.default_rng(0).lognormal(4, 0.8, (200, 64)).round() ** 2

    def slowest_over_mean(balance):
        layout = BatchSplitter(num_ranks=4, micro_batch_size=2, balance=balance)
        loads = np.array(
            [[sum(batch[p].sum() for p in pieces) for pieces in layout.cut(batch, batch)] for batch in costs]
        )
        return np.mean(loads.max(1) / loads.mean(1))

    assert slowest_over_mean(True) <= 1.15
    assert slowest_over_mean(False) > 1.5


@given(st.lists(st.floats(-1, 1) | st.just(np.nan), min_size=2, max_size=30), st.integers(0, 30))
def test_moments_merge_and_keep_their_digits(values, cut):
    values = np.array([*values, 0.5])
    merged = merge_moments(moments_of(values[:cut] + 1e8), moments_of(values[cut:] + 1e8))
    assert merged[0] == np.isfinite(values).sum()
    np.testing.assert_allclose(
        [merged[1] - 1e8, deviation(merged)], [np.nanmean(values), np.nanstd(values)], atol=1e-6
    )
