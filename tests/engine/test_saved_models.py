"""Starting from saved weights; averaged and best weights; the test split."""

import shutil

import pytest
import safetensors.torch
import torch

import runner
from runner.store.checkpoints import list_checkpoints, read_checkpoint
from runner.store.model_file import SavedModel
from tests.support.runs import TINY_DARCY, assert_same_bits, rows, summary, train, weights


def tiny(folder, *keys):
    return train(folder, *TINY_DARCY, *keys)


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), atol=0, rtol=0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    keys = ["training.ema_decay=0.8", "best.keep=2", "validation.every_steps=1", "data.num_test=3"]
    tiny(
        folder,
        *keys,
        "checkpoint.every_steps=1",
        "checkpoint.keep=null",
        "schedule=constant",
        "schedule.start_lr=0.1",
    )
    return folder


@pytest.mark.slow
def test_the_average_follows_its_definition_and_is_validated(source, tmp_path):
    tiny(tmp_path / "start", "training.steps=0")
    average = weights(tmp_path / "start")
    for folder in list_checkpoints(source / "checkpoints"):
        live = read_checkpoint(folder).tensors.within("model")
        average = {name: 0.8 * value + 0.2 * live[name] for name, value in average.items()}
    torch.testing.assert_close(runner.load(source, weights="ema").state_dict(), average)
    scores = tiny(tmp_path / "scored", "training.steps=0", f"init_from={source}", "init.weights=ema")["val"]
    assert scores["rel_l2"] == summary(source)["val"]["ema/rel_l2"]


def test_the_best_are_kept_and_the_test_split_is_scored_once(source):
    ranked = sorted((row["rel_l2"], row["step"]) for row in rows(source) if row["split"] == "val")[:2]
    assert [(entry["score"], entry["step"]) for entry in summary(source)["best"]] == ranked
    assert {int(path.stem[5:]) for path in (source / "best").iterdir()} == {step for _, step in ranked}
    best = read_checkpoint(source / "checkpoints" / f"step_{ranked[0][1]:08d}").tensors.within("model")
    assert_equal(runner.load(source, weights="best").state_dict(), best)
    (row,) = [row for row in rows(source) if row["split"] == "test"]
    assert summary(source)["test"]["rel_l2"] == row["rel_l2"] != summary(source)["val"]["rel_l2"]


def test_early_stopping_counts_from_its_start_step_and_survives_a_resume(tmp_path):
    keys = ["best.score=baseline/rel_l2", "best.patience=2", "best.start_step=3", "validation.every_steps=1"]
    result = tiny(tmp_path / "unbroken", *keys, "training.steps=50")
    assert (result["status"], result["step"]) == ("finished", 5)
    tiny(tmp_path / "resumed", *keys, "training.steps=50", "training.stop_at_step=4")
    with pytest.raises(runner.InputError, match=r"validation\.every_steps"):
        tiny(tmp_path / "resumed", *keys, "training.steps=50", "validation.every_steps=2")
    tiny(tmp_path / "resumed", *keys, "training.steps=50")
    assert_same_bits(tmp_path / "resumed", tmp_path / "unbroken")


def test_a_run_that_stopped_early_in_an_extension_can_be_extended_by_less(tmp_path):
    keys = ["best.score=baseline/rel_l2", "best.patience=2", "validation.every_steps=1"]
    lengths = [tiny(tmp_path, *keys, f"resume.extend_to={n}")["step"] for n in ("null", 50, 6)]
    assert lengths == [3, 5, 6]


def test_a_misspelt_score_is_refused_before_training(tmp_path):
    with pytest.raises(runner.InputError, match="Did you mean 'rel_l2'"):
        tiny(tmp_path / "run", "best.keep=1", "best.score=rel_2")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("part", ["", "model.safetensors", "checkpoints/step_00000006"])
def test_a_run_of_no_steps_writes_the_model_it_started_from(source, tmp_path, part):
    train(
        tmp_path,
        "data.num_train=5",
        "data.num_val=2",
        "training.steps=0",
        f"init_from={source / part}",
        "init.architecture=true",
    )
    assert_equal(runner.load(tmp_path).state_dict(), weights(source))


WRAPPERS = {
    "plain.pt": lambda state, path: torch.save(state, path),
    "plain.safetensors": safetensors.torch.save_file,
    "lightning.ckpt": lambda state, path: torch.save(
        {"epoch": 3, "state_dict": {f"model._orig_mod.{k}": v for k, v in state.items()}}, path
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_bare_networks_state_dict_loads(source, tmp_path, name):
    WRAPPERS[name](dict(runner.load(source).network.state_dict()), tmp_path / name)
    tiny(tmp_path / "run", "training.steps=0", f"init_from={tmp_path / name}")
    assert_equal(weights(tmp_path / "run"), weights(source))


def test_loading_is_strict_unless_asked(source, tmp_path):
    keys = ["training.steps=0", f"init_from={source}", "model.n_layers=3"]
    with pytest.raises(runner.InputError, match=r"network\.blocks\.2\.norm1\.weight is missing"):
        tiny(tmp_path / "strict", *keys)
    tiny(tmp_path / "partial", *keys, "model.n_layers=1", "init.strict=false")
    assert "network.blocks.1.norm1.weight is unused" in (tmp_path / "partial" / "run.log").read_text()
    tiny(tmp_path / "fresh", *keys, "init.fresh=[blocks.2,head]")
    same = {
        name
        for name, value in weights(source).items()
        if torch.equal(value, weights(tmp_path / "fresh")[name])
    }
    assert same == {name for name in weights(source) if ".head." not in name}


@pytest.mark.slow
def test_a_fine_tune_keeps_frozen_weights_and_outlives_its_source(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy")
    keys = [f"init_from={copy}", "training.freeze=[lift]", "data.resolution=9", "init.architecture=true"]
    tiny(tmp_path / "unbroken", *keys)
    tiny(tmp_path / "resumed", *keys, "training.stop_at_step=2")
    shutil.rmtree(copy)
    tiny(tmp_path / "resumed", *keys)
    assert_same_bits(tmp_path / "resumed", tmp_path / "unbroken")
    assert torch.equal(
        weights(tmp_path / "resumed")["network.lift.fc1.weight"], weights(source)["network.lift.fc1.weight"]
    )


def test_a_model_file_cannot_make_load_run_other_code(tmp_path):
    for target in (
        "pathlib.Path.touch",
        "runner.run",
        "runner.domains.pde.Fields",
        "runner.config.recipes.build",
    ):
        SavedModel(
            {"_target_": "runner.MultiTask", "tasks": {"a": {"_target_": target}}}, "float32", {}
        ).write(tmp_path / "m")
        with pytest.raises(runner.InputError, match="trust=True"):
            runner.load(tmp_path / "m")
