"""Compares layouts with one process in a single run each, and marks the costly cases of a test."""

import itertools

import torch

import runner
from tests.support.layouts import MODELS, OPTIMIZERS
from tests.support.runs import assert_same_result, last_checkpoint, rows, train_all

_KEYS = [
    *("training.precision=fp64", "training.steps=4", "training.ema_decay=0.5", "best.keep=1"),
    *("logging.every_steps=1", "training.max_grad_norm=0.5", "training.workers=0"),
]


def assert_layouts_equal_one_process(
    folder, layouts, processes, models=MODELS, optimizers=OPTIMIZERS, tolerance=1e-8
):
    """Each layout logs and saves what one process does. The `optimizers` take turns.

    It costs a quarter of `assert_layouts_are_exact`, which also resumes. Layout n runs in `folder / str(n)`.
    """

    def config(name, model, optimizer, *layout):
        own = (f"training.{key}" for key in layout)
        return models[model](folder / name, f"optimizer={optimizer}", *_KEYS, *own)

    def saved(run):
        # A custom optimizer also has a description for each rank.
        state = {name: x for name, x in last_checkpoint(run).tensors.items() if "#trees" not in name}
        logged = [(row["loss"], row.get("grad_norm", 0)) for row in rows(run) if "loss" in row]
        return state, logged, runner.load(run, trust=True).state_dict()

    cases = [(model, each, *keys) for (model, *keys), each in zip(layouts, itertools.cycle(optimizers))]
    train_all([config(str(number), *case) for number, case in enumerate(cases)], processes)
    for model, optimizer in dict.fromkeys(case[:2] for case in cases):
        runner.run(config(f"alone-{model}-{optimizer}", model, optimizer, "processes=1"))
    for number, (model, optimizer, *_) in enumerate(cases):
        split, alone = folder / str(number), folder / f"alone-{model}-{optimizer}"
        assert_same_result(split, alone, tolerance)
        torch.testing.assert_close(saved(split), saved(alone), atol=tolerance, rtol=0)
