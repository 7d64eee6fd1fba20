"""The model files of a mostly frozen model share the run's one copy of the frozen weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import runner
from runner.store import tensors
from runner.store.model_file import read_model
from runner.store.tensors import SavedTensors, narrow, serialised
from tests.support.forks import command, config_of, fork
from tests.support.meddling import flip_a_bit, meddling
from tests.support.runs import assert_same_bits, assert_same_result, train_all, weights

KEYS = ["training.steps=4", "training.freeze=['0','2']", "training.ema_decay=0.5", "best.keep=2"]
TRAINED = {"4.weight", "4.bias"}


class Wide(nn.Sequential):
    """Has 1.3 MB of float64 weights that bfloat16 holds exactly, and a small head."""

    def __init__(self, width=400):
        super().__init__(
            nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
        )
        self.bfloat16()


def config(run, *keys, **model):
    return config_of(run, *KEYS, *keys) | {"model": {"_target_": f"{__name__}.Wide", **model}}


def model_files(run):
    return sorted(path.relative_to(run) for path in [*run.glob("model*.safetensors"), *run.glob("best*/*")])


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), atol=0, rtol=0)


def assert_same_models(run, other):
    assert model_files(run) == model_files(other)
    for name in model_files(run):
        assert (run / name).read_bytes() == (other / name).read_bytes()
        assert_equal(read_model(run / name).weights, read_model(other / name).weights)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    runner.run(config(folder := tmp_path_factory.mktemp("base") / "run"))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "best")  # That is also the name of a folder in a run.


def test_the_files_hold_what_trained_and_open_whole(run):
    assert len(model_files(run)) == 6
    assert all(load_file(run / name).keys() == TRAINED for name in model_files(run))
    stored = load_file(run / "checkpoints/frozen/rank_0000.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {torch.bfloat16}
    assert {tensor.dtype for tensor in weights(run).values()} == {torch.float64}
    for path in (run, run / "best/step_00000004.safetensors"):
        assert_equal(runner.load(path, trust=True).state_dict(), weights(run))
    assert_equal(read_model(run, "ema").weights, read_model(run / "checkpoints/step_00000004", "ema").weights)


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "width"), [(["training.freeze=['0']"], 400), ([], 100)])
def test_a_file_stays_whole_where_little_would_be_saved(tmp_path, keys, width):
    runner.run(config(tmp_path, "training.steps=1", *keys, width=width))
    assert_equal(load_file(tmp_path / "model.safetensors"), weights(tmp_path))


def test_a_file_that_is_copied_away_names_the_cure_and_an_export_stands_alone(run, tmp_path):
    expected = weights(run)
    shutil.copy(run / "model.safetensors", tmp_path)
    with pytest.raises(runner.InputError, match=r"only the weights that trained.*missing.*runner export RUN"):
        runner.load(tmp_path / "model.safetensors", trust=True)
    command("export", run, f"output={tmp_path / 'model.safetensors'}")
    shutil.rmtree(run)
    assert_equal(load_file(tmp_path / "model.safetensors"), expected)
    assert_equal(runner.load(tmp_path / "model.safetensors", trust=True).state_dict(), expected)


def test_other_frozen_weights_are_never_used(run):
    flip_a_bit(run / "checkpoints/frozen/rank_0000.safetensors")
    with pytest.raises(runner.InputError, match="checkpoints/frozen are damaged or belong to another model"):
        runner.load(run, trust=True)


def test_a_resumed_run_writes_the_same_files_and_repairs_a_best_one(finished, tmp_path):
    runner.run(config(tmp_path, "training.stop_at_step=2"))
    (tmp_path / "best/step_00000002.safetensors").unlink()
    runner.run(config(tmp_path))
    assert_same_bits(tmp_path, finished)
    assert_same_models(tmp_path, finished)


@pytest.mark.slow
def test_a_best_model_before_the_first_checkpoint_at_another_layout(finished, tmp_path):
    keys = ["checkpoint.every_steps=null"]
    train_all([config(tmp_path, *keys, "training.zero_stage=3", "training.stop_at_step=3")], 2)
    runner.run(config(tmp_path, *keys))
    assert_same_result(tmp_path, finished)
    for name in model_files(finished):
        assert load_file(tmp_path / name).keys() == TRAINED
        torch.testing.assert_close(*(dict(read_model(each / name).weights) for each in (tmp_path, finished)))


def test_lost_frozen_weights_are_written_again_for_the_best_models(finished, tmp_path):
    runner.run(config(tmp_path, *meddling(tmp_path, tmp_path / "checkpoints", "remove")))
    assert_same_models(tmp_path, finished)


def test_a_frozen_weight_that_a_callback_moves_is_in_the_later_files(tmp_path):
    runner.run(config(tmp_path, "training.callbacks=[{_target_: tests.support.parts.Teacher}]"))
    assert load_file(tmp_path / "model.safetensors").keys() == TRAINED | {"0.bias"}
    for step in (2, 4):
        best, checkpoint = f"best/step_{step:08d}.safetensors", f"checkpoints/step_{step:08d}"
        assert_equal(read_model(tmp_path / best).weights, read_model(tmp_path / checkpoint).weights)


@pytest.mark.slow
def test_a_fork_does_without_its_parent(run, finished, tmp_path):
    same = fork(run, tmp_path / "same", "step=2")
    thawed = fork(run, tmp_path / "thawed", "step=2", "training.freeze=[]", "schedule.start_lr=1e-3")
    shutil.rmtree(run)
    assert_same_bits(same, finished)
    assert_same_models(same, finished)
    command("clean", thawed, "all=true", "yes=true")
    inherited = "best/step_00000002.safetensors"
    assert_equal(read_model(thawed / inherited).weights, read_model(finished / inherited).weights)


@pytest.mark.slow
def test_clean_keeps_the_only_copy_and_the_run_still_serves(run, finished, tmp_path):
    command("clean", run, "all=true", "yes=true")
    assert [path.name for path in run.glob("checkpoints/*")] == ["frozen"]
    assert_same_models(run, finished)
    command("evaluate", run, "weights=best")
    command("reproduce", run, f"run_dir={tmp_path / 'again'}")
    assert_same_models(tmp_path / "again", finished)
    runner.run(config(tmp_path / "next", "training.steps=0", "seed=5") | {"init_from": str(run)})
    assert_equal(read_model(tmp_path / "next").weights, weights(finished))


def test_narrowing_changes_no_bit(tmp_path):
    values = {
        "bfloat16": torch.tensor([1e30, -0.0, float("inf")]).bfloat16().float(),
        "float16": torch.tensor([1 + 2**-10]),
        "float32": torch.tensor(1 + 2**-20, dtype=torch.float64),
        "float64": torch.tensor([1.0, 0.1], dtype=torch.float64),
        "int64": torch.tensor([1]),
    }
    stored = dict(values)
    (tmp_path / "file").write_bytes(b"".join(serialised(stored, narrow(stored))))
    assert all(each.dtype == getattr(torch, name) for name, each in load_file(tmp_path / "file").items())
    assert tensors.checksum("", SavedTensors([tmp_path / "file"])) == tensors.checksum("", values)
