"""Frozen weights are stored once in a run."""

import pytest
import torch
from safetensors.torch import load_file

import runner
from tests.support.parts import own
from tests.support.runs import assert_same_bits, assert_same_result, compose, train_all, weights

KEYS = ["training.freeze=['0']", "training.steps=5", "checkpoint.every_steps=1", "training.precision=fp64"]


def stored(folder):
    return {name for path in folder.glob("*.safetensors") for name in load_file(path) if "model/" in name}


@pytest.mark.slow
def test_they_lie_beside_the_checkpoints_at_any_layout(tmp_path):
    runner.run(own(compose(tmp_path / "alone", *KEYS)))
    train_all(
        [own(compose(tmp_path / "moved", *KEYS, "training.zero_stage=3", "training.stop_at_step=2"))], 2
    )
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("moved/checkpoints/frozen/*")}
    runner.run(own(compose(tmp_path / "moved", *KEYS)))
    assert_same_result(tmp_path / "moved", tmp_path / "alone")
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert stored(tmp_path / "moved/checkpoints/frozen") == {"model/0.weight", "model/0.bias"}
    assert stored(tmp_path / "moved/checkpoints/step_00000005") == {"model/4.weight", "model/4.bias"}


@pytest.mark.slow
@pytest.mark.parametrize("stop", [2, 4])
def test_one_that_a_callback_moves_is_saved_again(tmp_path, stop):
    keys = [*KEYS, "training.callbacks=[{_target_: tests.support.parts.Teacher}]"]
    for name, *more in [["whole"], ["resumed", f"training.stop_at_step={stop}"], ["resumed"]]:
        runner.run(own(compose(tmp_path / name, *keys, *more)))
    assert_same_bits(tmp_path / "resumed", tmp_path / "whole")
    final = load_file(tmp_path / "whole/model.safetensors")
    torch.testing.assert_close(weights(tmp_path / "whole"), final, atol=0, rtol=0)


def test_damage_to_them_is_named_and_nothing_is_lost(tmp_path):
    runner.run(own(compose(tmp_path, *KEYS, "training.stop_at_step=2")))
    (path,) = tmp_path.glob("checkpoints/frozen/*")
    sound = path.read_bytes()
    path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    with pytest.raises(runner.RunError, match=r"frozen.*checksum"):
        runner.run(own(compose(tmp_path, *KEYS)))
    path.write_bytes(sound)
    assert runner.run(own(compose(tmp_path, *KEYS)))["status"] == "finished"
