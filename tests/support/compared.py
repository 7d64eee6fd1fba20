"""Tiny real runs for the tests of `compare`, TensorBoard and W&B."""

import runner
from runner.config.overrides import apply

ADAM, ADAMW = "runner.optim.Adam", "runner.optim.AdamW"


def closeness(output, target):
    """A metric of which more is better."""
    return 1 / (1 + (output - target).abs().sum(1))


def distance(output, target):
    return (output - target).abs().sum(1)


def undefined(output, target):
    return output.sum(1) * float("nan")


def config(run_dir, lr=0.01, **keys):
    """A run of four steps. In `keys`, two underscores stand for a dot."""
    points = {"_target_": "tests.support.parts.Points", "count": 8}
    base = {
        "run_dir": str(run_dir),
        "model": {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 2},
        "loss": {"_target_": "torch.nn.MSELoss"},
        "data": {"_target_": "runner.data.Datasets", "train": points, "val": points | {"seed": 1}},
        "optimizer": {"_target_": ADAM},
        "schedule": {"_target_": "runner.optim.Constant", "start_lr": lr},
        "training": {"steps": 4, "batch_size": 4, "device": "cpu", "precision": "fp64"},
        "checkpoint": {"verify_model": False},
        "logging": {"tensorboard": False, "plots": False, "every_steps": 1},
    }
    return apply(base, {key.replace("__", "."): value for key, value in keys.items()})


def train(run_dir, lr=0.01, **keys):
    """Returns the run's objective."""
    return runner.run(config(run_dir, lr, **keys))["objective"]


def scored_by(function, mode):
    metric = {"_target_": f"tests.support.compared.{function}", "_partial_": True}
    return {"metrics": {"score": metric}, "best": {"score": "score", "mode": mode}}


def as_sweep(folder):
    """Marks a folder as a sweep's, so that the runs made in it are its jobs."""
    folder.mkdir(parents=True)
    (folder / "sweep.json").write_text('{"format": 2}')
    return folder
