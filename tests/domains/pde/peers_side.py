"""neuraloperator's and PhysicsNeMo's operators by `_target_`, with no wrapper."""

import torch

import runner
from tests.support import runs

MODELS = {
    "neuralop.models.FNO": {"n_modes": [4, 4], "hidden_channels": 8},
    "physicsnemo.models.fno.FNO": {
        "latent_channels": 8,
        "num_fno_modes": 3,
        "padding": 2,
        "out_channels": None,
    },
    "physicsnemo.models.transolver.Transolver": {"n_layers": 1, "n_hidden": 8, "n_head": 2, "use_te": False},
}


def main(folder):
    """By model, the first and the last training loss."""
    losses = {}
    for target, arguments in MODELS.items():
        keys = [*runs.TINY_DARCY, "training.steps=20", f"data.channels_first={'FNO' in target}"]
        whole, resumed = folder / target, folder / f"{target}_resumed"
        for run, more in ((whole, []), (resumed, ["training.stop_at_step=7"]), (resumed, [])):
            runner.run(runs.compose(run, *keys, *more) | {"model": {"_target_": target, **arguments}})
        runs.assert_same_bits(resumed, whole)
        assert runner.load(whole, trust=True)(torch.ones(2, 6, 6, 1)).shape == (2, 6, 6, 1)
        first, *_, last = (row["loss"] for row in runs.rows(whole) if row["split"] == "train")
        losses[target] = first, last
    return losses
