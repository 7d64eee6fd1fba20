"""`tune` ranks layouts without running any, learns from its trials, and prints overrides that run."""

import signal
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from runner.base.errors import InputError, RunError
from runner.base.signals import SignalWatch
from runner.cli import tune
from runner.config.training import Training
from runner.engine.cost import Cost
from runner.experiment.layout_estimate import calibration
from runner.experiment.layout_search import Search, list_layouts
from runner.jobs.survey import Survey
from tests.support.runs import TINY_DARCY, cli, train

GB = 1e9


def transformer(width, depth, sizes, **more):
    """The survey of a transformer in bf16 on devices of 80 GB, for one batch of samples of these sizes."""
    block, end = 4 * 12 * width**2, 4 * 32000 * width
    weights, saved = depth * block + 2 * end, 34 * width * depth
    per_token = Cost(
        flops=1.5 * weights,
        block_flops=0.5 * depth * block,
        saved_bytes=saved + 4 * 32000,
        block_bytes=saved,
        split_bytes=0.7 * saved,
        input_bytes=4 * width * depth,
        largest_bytes=4 * 32000,
    )
    per_sample = [[size * value for value in per_token] for size in sizes]
    batch = {
        "sizes": sizes,
        "costs": sizes,
        "per_pass": Cost(operators=100 * depth),
        "per_sample": per_sample,
    }
    plans = {
        "blocks": [block] * depth,
        "can_recompute": True,
        "pipeline_modules": [end, *[block] * depth, end],
    }
    plans |= {"tensor_weights": depth * block, "tensor_parts": 8}
    device = {"peak_flops": 1e15, "free_bytes": 80 * GB}
    return Survey(weights=weights, trainable=weights, batches=[batch], **device | plans | more)


SMALL = transformer(768, 12, [1024] * 64)
LARGE = transformer(5120, 40, [2048] * 64)
"""Its training state takes 206 GB."""


def layouts_of(survey, ranks=8, **given):
    def count_ranks(training):
        training.check_processes(ranks)
        return ranks

    return list_layouts(survey, Training(**given), given, count_ranks)


@pytest.fixture(scope="module")
def large_layouts():
    return layouts_of(LARGE)


def test_a_small_model_ranks_plain_data_parallelism_first():
    assert Search(SMALL, layouts_of(SMALL), None).next().keys == {}


def test_a_model_that_no_rank_holds_ranks_a_split_first(large_layouts):
    search = Search(LARGE, large_layouts, None)
    first = search.next()
    assert first.training.zero_stage == 3 or first.training.pipeline_parallel > 1
    assert 206 * GB / 8 < search.expected(first)[1] < 80 * GB


def test_the_state_takes_the_bytes_of_the_zero_paper(large_layouts):
    state = {
        each.training.zero_stage: each.estimate.memory[1] / (LARGE.weights / 4)
        for each in large_layouts
        if each.keys.keys() <= {"zero_stage"}
    }
    assert (state[0], state[1]) == pytest.approx((16, 8 + 8 / 8))
    assert 16 / 8 < state[3] < 3 and state[2] == pytest.approx(4 + 16 / 8, rel=0.1)


def test_one_long_sample_needs_context_parallelism():
    survey = transformer(1024, 16, [500_000], has_context_plan=True)
    assert Search(survey, layouts_of(survey), None).next().training.context_parallel > 1


def test_few_micro_batches_rank_an_interleaved_pipeline_first():
    survey = transformer(4096, 40, [2048] * 8, tensor_parts=1)
    best = Search(survey, layouts_of(survey, 4, zero_stage=0), None).next().training
    assert best.pipeline_parallel == 4 and best.pipeline_chunks > 1


def test_a_rare_long_text_ranks_auto_first():
    short, long = (transformer(1024, 16, [n] + [2000] * 15).batches for n in (2000, 400_000))
    survey = replace(transformer(1024, 16, [1], slices_tokens=True, tensor_parts=1), batches=long + 5 * short)
    assert (
        Search(survey, layouts_of(survey, pipeline_parallel=1), None).next().keys["context_parallel"]
        == "auto"
    )


def test_a_pipeline_gives_a_costly_encoder_its_own_layout():
    survey = transformer(2048, 16, [2048] * 32, encoder_weights=1e8)
    for sample in survey.batches[0]["per_sample"]:
        sample[Cost._fields.index("encoder_flops")] = sample[0] / 3
    assert Search(survey, layouts_of(survey, pipeline_parallel=4), None).next().training.encoder_parallel


def test_experts_are_divided_evenly_and_need_less_memory():
    survey = replace(SMALL, expert_weights=0.6 * SMALL.weights, expert_parts=12)
    only = [each for each in layouts_of(survey) if each.keys.keys() <= {"expert_parallel"}]
    state = {each.training.expert_parallel: each.estimate.memory[1] for each in only}
    assert state == pytest.approx({n: 4 * SMALL.weights * (0.4 + 0.6 / n) for n in (1, 2, 4)})


def test_only_what_the_plans_allow_is_listed_and_given_keys_stay(large_layouts):
    def values(layouts, key):
        return {getattr(each.training, key) for each in layouts}

    assert values(large_layouts, "tensor_parallel") == {1, 2, 4, 8}
    assert values(large_layouts, "context_parallel") == values(large_layouts, "expert_parallel") == {1}
    assert any({"tensor_parallel", "pipeline_parallel", "zero_stage"} <= e.axes for e in large_layouts)
    fixed = layouts_of(LARGE, zero_stage=1, micro_batch_size=2, activation_checkpointing=False)
    assert {key for each in fixed for key in each.keys} <= {"pipeline_parallel", "pipeline_chunks"}
    assert values(fixed, "pipeline_parallel") == {1, 2, 4, 8}


def test_samples_of_unequal_size_get_a_limit_on_tokens():
    layouts = layouts_of(transformer(64, 2, [100, 700, 200, 1000]), ranks=1, activation_checkpointing=False)
    assert [each.keys for each in layouts] == [{}, {"micro_batch_tokens": 2000}, {"micro_batch_tokens": 1000}]


def test_a_limit_that_is_not_fixed_is_one_candidate_among_others():
    survey = transformer(64, 2, [100] * 2, can_recompute=False, pipeline_modules=[], tensor_parts=1)
    layouts = list_layouts(survey, Training(micro_batch_tokens=150), (), lambda _: 1)
    limits = {(each.training.micro_batch_size, each.training.micro_batch_tokens) for each in layouts}
    assert limits == {(None, 150), (1, None), (None, None)}
    assert tune._overrides(layouts[1]).endswith(" training.micro_batch_tokens=null")


def test_trials_get_leaner_until_one_fits_although_the_estimates_are_far_too_low(large_layouts):
    search, tried = Search(LARGE, large_layouts, None), []
    while not search.seconds:
        tried.append(sum((layout := search.next()).estimate.memory))
        if 2.2 * tried[-1] > 80 * GB:
            search.note_out_of_memory(layout)
        else:
            search.note_result(layout, 1.0, 2.2 * tried[-1])
    assert tried == sorted(tried, reverse=True) and 1 < len(tried) <= 5


def test_if_nothing_is_expected_to_fit_only_the_leanest_is_tried(large_layouts):
    search = Search(LARGE, large_layouts, GB)
    leanest = search.next()
    assert sum(leanest.estimate.memory) == min(sum(each.estimate.memory) for each in large_layouts)
    assert not search.note_result(leanest, 1.0, 30 * GB) and search.next() is None


def test_a_refused_axis_is_not_tried_again(large_layouts):
    search, refusals = Search(LARGE, large_layouts, None), 0
    while layout := search.next():
        if "pipeline_parallel" in layout.axes:
            search.note_refusal(
                layout, "training.pipeline_parallel: this loss calls the model several times."
            )
            refusals += 1
        else:
            search.note_result(layout, *search.expected(layout))
    assert refusals == 1 and any("tensor_parallel" in each.axes for each in search.seconds)


def test_the_trials_go_on_past_their_number_until_one_fits(large_layouts, capsys):
    outcomes = iter([MemoryError(), InputError("It is refused.")])

    def trial(layout):
        if error := next(outcomes, None):
            raise error
        return 1.0, 50 * GB

    best = tune._try_layouts(Search(LARGE, large_layouts, None), tune.TuneOptions(trials=1), trial)
    first, second, last = capsys.readouterr().out.splitlines()
    assert "out of memory" in first and second.endswith("It is refused.")
    assert last.endswith(tune._overrides(best))


def test_a_mistake_that_no_layout_cures_ends_the_search(large_layouts):
    tried = []

    def trial(layout):
        tried.append(layout)
        raise InputError("data.val holds no samples.")

    with pytest.raises(InputError, match="no samples"):
        tune._try_layouts(Search(LARGE, large_layouts, None), tune.TuneOptions(), trial)
    assert len(tried) == 2


def test_if_nothing_keeps_to_the_limit_the_error_names_it(large_layouts):
    with pytest.raises(RunError, match=r"No layout fits memory_gb=1\. Try a higher limit"):
        tune._try_layouts(
            Search(LARGE, large_layouts, GB), tune.TuneOptions(memory_gb=1), lambda _: (1, 2 * GB)
        )


@pytest.mark.parametrize(("replicas", "lowest_stage"), [(1, 0), (2, 2)])
def test_a_flag_may_follow_the_keys_and_only_replicas_raise_the_stage(
    replicas, lowest_stage, tmp_path, monkeypatch, printed
):
    seen = []

    def plan(settings, fixed, *_):
        seen.append((settings.training.zero_stage, fixed & {"zero_stage", "replicas"}))
        raise RunError("Enough.")

    monkeypatch.setattr(tune, "_plan", plan)
    printed("tune", f"training.replicas={replicas}", "--config-dir", tmp_path, status=1)
    assert seen == [(lowest_stage, {"replicas"})]


def test_a_stop_signal_ends_a_trial_and_its_ranks(tmp_path):
    file = tmp_path / "pid"
    trial = ["sh", "-c", f"sleep 600 & echo $! > '{file}'; kill -TERM $PPID; wait"]
    with SignalWatch() as signals, pytest.raises(RunError, match="Stopped by SIGTERM") as caught:
        tune._run(trial, signals)
    assert caught.value.exit_status == 128 + signal.SIGTERM
    with suppress(psutil.NoSuchProcess):
        assert not psutil.Process(int(file.read_text())).cmdline()


def test_calibration_learns_which_part_was_misjudged():
    parts = [(1, 0.1, 0.1), (1, 0.1, 1), (0.5, 0.5, 0.2)]
    factors = calibration([(each, 2 * each[0] + 2 * each[1] + 10 * each[2]) for each in parts])
    assert factors @ (1, 0.2, 2) == pytest.approx(22.4, rel=0.1)


@pytest.mark.slow
def test_tune_prints_overrides_that_run(tmp_path):
    keys = [*TINY_DARCY, "training.device=cpu", "training.batch_size=2"]
    rampup = ["training.rampup.start=1", "training.rampup.samples=4"]
    *lines, best = cli("tune", "steps=2", *keys, *rampup, cwd=tmp_path).stdout.splitlines()
    trials = [line.split() for line in lines if "training.zero_stage" in line]
    assert len(trials) == 2 and best.split() == min(trials, key=lambda words: float(words[2]))[4:]
    assert train(tmp_path / "run", *keys, *best.split())["status"] == "finished"
    refused = cli("tune", "steps=2", "memory_gb=0.001", *keys, cwd=tmp_path, status=1)
    assert refused.stdout.count("over the limit") == 1 and "No layout fits" in refused.stderr


@pytest.mark.slow
def test_tune_tries_the_splits_that_the_model_has(tmp_path):
    keys = [*TINY_DARCY, "training.device=cpu", "training.batch_size=1", "training.processes=2"]
    fixed = ["sharding=ddp", "training.activation_checkpointing=false"]
    output = cli("tune", "steps=2", *keys, *fixed, cwd=tmp_path).stdout
    trials = [line.split()[6:] for line in output.splitlines()[:-1] if "training.zero_stage=0" in line]
    assert sorted(trials) == [[], ["training.pipeline_parallel=2"], ["training.tensor_parallel=2"]]
