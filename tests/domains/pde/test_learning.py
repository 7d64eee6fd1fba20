"""Whole runs of the shipped settings. The default run itself is checked from an installed wheel, in CI."""

import pytest

from tests.support.folders import real_data
from tests.support.runs import train

pytestmark = pytest.mark.slow


def test_real_darcy_flow(tmp_path):
    files = [
        f"data.train='{real_data('darcy/darcy_train_16.pt')}'",
        f"data.val='{real_data('darcy/darcy_test_16.pt')}'",
    ]
    scores = train(tmp_path, "experiment=fields", *files)["val"]
    assert scores["baseline/rel_l2"] == pytest.approx(0.487, abs=1e-3)
    assert scores["rel_l2"] < 0.09


def test_fine_tuning_on_a_finer_grid_beats_a_fresh_start(tmp_path):
    train(tmp_path / "coarse", "data.resolution=12", "training.steps=400")
    few = ["data.resolution=20", "data.num_train=16", "data.num_val=32", "data.seed=1", "training.steps=80"]
    tuned = train(tmp_path / "tuned", *few, f"init_from={tmp_path}/coarse")["val"]["rel_l2"]
    assert tuned < 0.7 * train(tmp_path / "fresh", *few)["val"]["rel_l2"]
