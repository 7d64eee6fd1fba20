"""What TensorBoard's HParams page and Weights & Biases get."""

import math
import shutil
import sys
from unittest.mock import MagicMock

import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups
from tensorboard.summary.writer import event_file_writer

import runner
from runner.cli.main import main
from runner.config.check import check_config
from runner.store.run_directory import RunDirectory
from tests.support.compared import ADAMW, as_sweep, config, train


def hparams_page(folder, sorted_by):
    """The keys and the metrics of each row, as TensorBoard's server gives them to the browser."""
    events = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    context = backend_context.Context(TBContext(data_provider=MultiplexerDataProvider(events, str(folder))))
    request = api_pb2.ListSessionGroupsRequest(
        allowed_statuses=api_pb2.Status.values(),
        slice_size=100,
        col_params=[api_pb2.ColParams(hparam=sorted_by, order=api_pb2.ORDER_ASC)],
    )
    return {
        row.name.removesuffix("/tensorboard"): {
            **{key: getattr(value, value.WhichOneof("kind")) for key, value in row.hparams.items()},
            **{metric.name.tag: metric.value for metric in row.metric_values},
        }
        for row in list_session_groups.Handler(RequestContext(), context, "", request).run().session_groups
    }


@pytest.mark.slow
def test_the_hparams_page_has_each_runs_keys_and_final_metrics(tmp_path, monkeypatch):
    # A file's name ends in this count, and as text the 11 of the resumed start sorts before its first 9.
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(7))

    def logged(name, **keys):
        test = {"_target_": "tests.support.parts.Points", "count": 4, "seed": 2}
        return train(tmp_path / name, logging__tensorboard=True, data__test=test, **keys)

    plain = logged("plain", tags=["a", "b"], note="https://me:hunter22@example.org")
    logged("other", optimizer={"_target_": ADAMW}, model__bias=False, training__max_grad_norm=2.0)
    for name in ("resumed", "stopped"):
        logged(name, training__stop_at_step=2)
    for name in ("resumed", "extended", "extending"):
        logged(name)
    extended = logged("extended", resume__extend_to=8)
    logged("extending", resume__extend_to=8, training__stop_at_step=6)
    rows = hparams_page(tmp_path, sorted_by="training.max_grad_norm")
    assert len(rows) == 6
    assert (rows["plain"]["optimizer"], rows["other"]["optimizer"]) == ("Adam", "AdamW")
    assert (rows["plain"]["tags"], rows["plain"]["note"]) == ("[a,b]", "https://me:***@example.org")
    assert rows["other"]["model.bias"] is False and "model.bias" not in rows["plain"]
    assert rows["plain"]["final/objective"] == rows["resumed"]["final/objective"] == pytest.approx(plain)
    assert rows["extended"]["final/objective"] == pytest.approx(extended)
    assert (rows["extended"]["final/step"], rows["extended"]["resume.extend_to"]) == (8, "8 at step 4")
    assert "final/objective" not in rows["stopped"]
    finals = [name for name in rows["plain"] if name.startswith("final/")]
    assert "final/test/loss" in finals and all(math.isnan(rows["extending"][name]) for name in finals)


@pytest.fixture
def started(monkeypatch):
    """Trains with a stand-in for W&B, which sends nothing, and returns the arguments of its `init`."""
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())

    def start(run_dir, lr=0.01, **keys):
        wandb.init.reset_mock()
        train(run_dir, lr, logging__wandb_project="test", **keys)
        return wandb.init.call_args.kwargs

    return start


@pytest.mark.slow
def test_runs_of_the_same_name_share_no_group(tmp_path, started):
    places = [tmp_path / "a" / "0", tmp_path / "b" / "0", tmp_path / "c" / "a" / "0"]
    places += [as_sweep(tmp_path / name / "sweep") / "0" for name in "ab"]
    assert len({started(place)["group"] for place in places}) == 5


def test_all_starts_of_a_run_share_its_group_and_labels(tmp_path, started):
    first = started(tmp_path / "run", tags=["a", "", "b" * 70], note="Why", training__stop_at_step=1)
    shutil.move(tmp_path / "run", tmp_path / "moved")
    second = started(tmp_path / "moved")
    assert (second["group"], second["tags"], second["notes"]) == (first["group"], ["a", "b" * 64], "Why")


@pytest.mark.slow
def test_a_jobs_group_is_its_sweep_and_its_keys_but_the_seed(tmp_path, started):
    sweep = as_sweep(tmp_path / "rates")
    jobs = [{"lr": lr, "seed": seed} for lr in (0.01, 0.1) for seed in (0, 1)]
    for number, keys in enumerate(jobs):
        RunDirectory(sweep / str(number)).write_config(
            check_config(config(sweep / str(number), **keys)).as_dict()
        )
    groups = [started(sweep / str(number), **keys)["group"] for number, keys in enumerate(jobs)]
    assert groups[0] == groups[1] != groups[2] == groups[3]
    assert groups[0].startswith("rates start_lr=0.01 ")
    sweep = sweep.rename(tmp_path / "grown")
    assert started(sweep / "4", training__zero_stage=1)["group"] not in groups
    assert started(sweep / "5", seed=2)["group"] == groups[0]
    assert started(sweep / "0" / "inner", seed=3)["group"] not in groups


def test_a_fork_and_a_reproduction_are_not_averaged_with_their_original(tmp_path, started):
    group = started(tmp_path / "run", checkpoint__every_steps=2)["group"]
    for command in (["fork", str(tmp_path / "run"), "step=2"], ["reproduce", str(tmp_path / "run")]):
        assert main([*command, f"run_dir={tmp_path / command[0]}"]) == 0
        assert sys.modules["wandb"].init.call_args.kwargs["group"] != group


def test_a_scripts_run_has_final_metrics_too(tmp_path):
    with runner.start(config(tmp_path / "run", logging__tensorboard=True)) as run:
        while not run.finished:
            runner.train_epoch(run)
            loss = runner.val_epoch(run)["loss"]
    assert hparams_page(tmp_path, "seed")["run"]["final/objective"] == pytest.approx(loss)
