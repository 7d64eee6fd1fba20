"""What happens to a run's files while it trains or rests is repaired, followed, or refused by name."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.base import drafts, fingerprint
from runner.base.assets import keeping_assets, kept
from runner.data import watch
from runner.store.checkpoints import list_checkpoints, read_checkpoint
from tests.store.test_changes import fields, netcdf, systems, zarr
from tests.support.marks import slow
from tests.support.meddling import flip_a_bit, meddling, shards
from tests.support.parts import own
from tests.support.runs import QUIET, TINY_DARCY, assert_same_bits, cli, compose, summary, train, train_all


def launch(config, processes):
    return runner.run(config) if processes == 1 else train_all([config], processes)[0]


def beside_an_unbroken_run(tmp_path, make, processes=1):
    launch(make(tmp_path / "unbroken"), processes)
    return launch(make(tmp_path / "run"), processes)


@pytest.mark.parametrize(
    ("kind", "how", "processes"),
    [(systems, "chmod", 1), slow(fields, "touch", 2), slow(netcdf, "copy_over", 1), slow(zarr, "touch", 1)],
)
def test_a_touch_changes_nothing(tmp_path, kind, how, processes):
    path, keys = kind(tmp_path)
    keys += ["training.steps=4", *meddling(tmp_path / "run", path, how)]
    before = path.stat().st_ctime_ns
    beside_an_unbroken_run(tmp_path, lambda run: compose(run, *keys), processes)
    assert path.stat().st_ctime_ns != before
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(("budget", "message"), [(1 << 30, "was changed during"), (0, "changed or touched")])
def test_a_change_that_a_fingerprint_misses_is_no_touch(tmp_path, monkeypatch, budget, message):
    monkeypatch.setattr(fingerprint, "WHOLE_FILE_BYTES", 8)
    monkeypatch.setattr(fingerprint, "BLOCK_BYTES", 4)
    monkeypatch.setattr(watch, "_MAX_CHECKSUM_BYTES", budget)
    path, keys = fields(tmp_path)
    before = fingerprint.fingerprint(None, [path])
    with pytest.raises(runner.InputError, match=message):
        train(tmp_path / "run", *keys, *meddling(tmp_path / "run", path, "flip"))
    assert fingerprint.fingerprint(None, [path]) == before


def test_a_rewritten_shard_refuses_a_resume(tmp_path):
    config = own(compose(tmp_path / "run", "training.steps=4", "training.stop_at_step=2"))
    config["data"]["train"] = shards(tmp_path, [4] * 8)
    runner.run(config)
    np.save(tmp_path / "part-3.npy", 2 * np.load(tmp_path / "part-3.npy"))
    assert "data has changed" in cli("resume", "run", cwd=tmp_path, status=2).stderr


@pytest.mark.slow
def test_evaluate_refuses_samples_that_are_held_out_of_changed_files(tmp_path):
    path, keys = fields(tmp_path)
    train(tmp_path / "run", *keys)
    np.savez(path, **{name: values[::-1] for name, values in np.load(path).items()})
    assert "may have trained on" in cli("evaluate", "run", cwd=tmp_path, status=2).stderr
    cli("evaluate", "run", f"data.val={path}", cwd=tmp_path)


EVERYTHING = [
    *("training.steps=6", "best.keep=2", "validation.every_steps=1", "training.ema_decay=0.5"),
    *("training.freeze=['0']", "logging.tensorboard=true", "logging.every_steps=1"),
]


@pytest.mark.parametrize(
    ("how", "processes"), [("rename", 1), slow("rename_and_reuse", 1), slow("rename", 2)]
)
def test_a_run_follows_its_renamed_folder(tmp_path, how, processes):
    keys = [*EVERYTHING, *meddling(tmp_path / "run", tmp_path / "run", how), "logging.plots=true"]
    found = beside_an_unbroken_run(tmp_path, lambda run: own(compose(run, *keys)), processes)
    renamed = tmp_path / "elsewhere/renamed"
    assert found == summary(renamed)
    assert_same_bits(renamed, tmp_path / "unbroken")
    assert not any(tmp_path.glob("run/*"))
    assert (tmp_path / "run").exists() == (how == "rename_and_reuse")

    def entries(run):
        return {path.relative_to(run) for path in run.rglob("*") if path.parent.name != "tensorboard"}

    assert entries(renamed) == entries(tmp_path / "unbroken")


@pytest.mark.slow
def test_a_sweep_stops_when_its_folder_is_renamed(tmp_path):
    keys = [*TINY_DARCY, *QUIET, *meddling(tmp_path / "sweep/0", tmp_path / "sweep", "rename")]
    done = cli("-m", *keys, "seed=1,2", "hydra.sweep.dir=sweep", cwd=tmp_path, status=2)
    assert "so the sweep has stopped" in done.stderr
    cli("resume", "elsewhere/renamed", cwd=tmp_path)
    assert [summary(tmp_path / "elsewhere/renamed" / job)["status"] for job in "01"] == ["finished"] * 2
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize("processes", [1, slow(2)])
def test_a_run_stops_when_its_folder_is_removed(tmp_path, processes):
    run = tmp_path / "run"
    config = own(compose(run, *EVERYTHING, *meddling(run, run, "remove"), f"training.processes={processes}"))
    with pytest.raises(runner.InputError, match=f"{run} was removed during the run"):
        runner.run(config)
    assert not run.exists()


@pytest.mark.parametrize(
    ("path", "how", "processes"),
    [("checkpoints", "remove", 1), slow("checkpoints/frozen/rank_0001.safetensors", "flip", 2)],
)
def test_lost_frozen_weights_are_written_again(tmp_path, path, how, processes):
    keys = ["training.steps=5", "training.freeze=['0']", f"training.zero_stage={3 * (processes - 1)}"]
    keys += meddling(tmp_path / "run", tmp_path / "run" / path, how)
    beside_an_unbroken_run(tmp_path, lambda run: own(compose(run, *keys)), processes)
    assert_same_bits(tmp_path / "run", tmp_path / "unbroken")
    assert all(read_checkpoint(each).frozen for each in list_checkpoints(tmp_path / "run/checkpoints"))


def test_a_best_model_is_written_again_or_named(tmp_path):
    keys = [*EVERYTHING, "best.keep=6", "checkpoint.every_steps=3"]
    runner.run(own(compose(tmp_path, *keys, "training.stop_at_step=3")))
    sound = {path: path.read_bytes() for path in tmp_path.glob("best*/*")}
    flip_a_bit(tmp_path / "best/step_00000003.safetensors")
    (tmp_path / "best_ema/step_00000003.safetensors").unlink()
    (lost := tmp_path / "best/step_00000002.safetensors").unlink()
    with pytest.raises(runner.InputError, match=f"{lost}, one of the run's best models, is missing"):
        runner.run(own(compose(tmp_path, *keys)))
    lost.write_bytes(sound[lost])
    runner.run(own(compose(tmp_path, *keys)))
    assert {path: path.read_bytes() for path in sound} == sound


@pytest.mark.slow
def test_an_altered_config_is_refused(tmp_path):
    runner.run(own(compose(tmp_path, "training.steps=4", "seed=17", "training.stop_at_step=2")))
    text = (file := tmp_path / "config.yaml").read_text()
    file.write_text(text.replace("seed: 17", "seed: 16"))
    assert "seed: 17 in the run, now 16" in cli("resume", ".", cwd=tmp_path, status=2).stderr
    file.write_text(
        text.replace("plots: false", "plots: false  # A comment.").replace("workers: auto", "workers: 0")
    )
    cli("resume", ".", cwd=tmp_path)


class Asset:
    def __init__(self, folder):
        self.folder, self.text, self.num_fills = folder, "tokens", 0

    def fill(self, folder):
        self.num_fills += 1
        if self.text is None:
            raise runner.InputError("The source is gone.")
        (folder / "inner").mkdir()
        (folder / "inner/file").write_text(self.text)

    def get(self, may_write=True):
        with keeping_assets(self.folder, may_write):
            return kept(str(self.folder), self.fill) / "inner/file"


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        Path.unlink,
        lambda file: shutil.rmtree(file.parents[1]),
        lambda file: file.parents[1].with_suffix(".sha256").write_bytes(bytes(80)),
    ],
)
def test_a_damaged_asset_is_made_again(tmp_path, damage):
    file = (asset := Asset(tmp_path)).get()
    damage(file)
    elsewhere = asset.get(may_write=False)
    assert (elsewhere.read_text(), elsewhere.is_relative_to(tmp_path)) == ("tokens", False)
    assert (asset.get(), asset.get(may_write=False), file.read_text()) == (file, file, "tokens")
    assert asset.num_fills == 3


@pytest.mark.parametrize(("text", "message"), [("other", "gives other files"), (None, "source is gone")])
def test_an_asset_that_cannot_be_made_again_is_named(tmp_path, text, message):
    flip_a_bit(file := (asset := Asset(tmp_path)).get())
    asset.text = text
    for may_write in (True, False):
        with pytest.raises(runner.InputError, match=f"{file.parents[1]}.*{message}"):
            asset.get(may_write)


def test_an_asset_without_checksums_is_taken_as_it_is(tmp_path):
    file = (asset := Asset(tmp_path)).get()
    (record := file.parents[1].with_suffix(".sha256")).unlink()
    asset.text = None
    assert (asset.get(may_write=False), record.exists()) == (file, False)
    assert (asset.get(), record.exists()) == (file, True)


def test_a_draft_is_synced_before_it_gets_its_name(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(drafts, "sync", lambda path: synced.append((path.name, (tmp_path / "new").exists())))
    with drafts.replacing(tmp_path / "new") as draft:
        draft.mkdir()
        (draft / "file").touch()
    assert synced == [("file", False), ("new", False), (tmp_path.name, True)]


@pytest.mark.parametrize("inner", ["", "weights"])
def test_a_failed_replacement_leaves_the_earlier_content(tmp_path, inner):
    def write(text, fails=False):
        with drafts.replacing(tmp_path / "model") as draft:
            (draft / inner).parent.mkdir(exist_ok=True)
            (draft / inner).write_text(text)
            if fails:
                raise ValueError(text)

    write("first")
    with pytest.raises(ValueError, match="second"):
        write("second", fails=True)
    assert (tmp_path / "model" / inner).read_text() == "first"
    write("third")
    assert (tmp_path / "model" / inner).read_text() == "third"
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
