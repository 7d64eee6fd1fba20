import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import runner
from runner.config.monitoring import Diagnostics
from runner.config.training import Training
from runner.contracts import Measurement, MicroBatch, Progress
from runner.data.options import DatasetsOptions
from runner.data.supervised import Supervised
from runner.engine.diagnostics import UpdateDiagnostics
from runner.engine.kalman_rule import KalmanRule
from runner.optim.kalman import LKF, flat_indices
from runner.parallel.model import ShardedModel
from runner.parallel.world import World
from tests.support.folders import REFERENCE
from tests.support.parts import own
from tests.support.runs import compose, rows

CASES = json.loads((REFERENCE / "optimizers" / "cases.json").read_text())["lkf"]
VALUES = np.load(REFERENCE / "optimizers" / "lkf.npz")
FILTER = {key: CASES[key] for key in ("kalman_lambda", "kalman_nue")} | {"rule": "deepmd"}
CPU = torch.device("cpu")


@pytest.mark.reference
@pytest.mark.parametrize("case", CASES["core"]["cases"])
def test_updates_match_the_reference(case):
    shapes = {name: torch.Size(shape) for name, shape in CASES["core"]["parameters"].items()}
    order = torch.cat([places.flatten() for places in flat_indices(list(shapes.values()))]).argsort()

    def flat(folder, *step):
        return torch.cat([torch.tensor(VALUES[f"core/{folder}/{name}"][step]).flatten() for name in shapes])[
            order
        ]

    kalman = LKF(list(shapes.values()), kf_blocksize=CASES["core"]["cases"][case]["kf_blocksize"], **FILTER)
    kalman.allocate(CPU)
    assert kalman.sizes == CASES["core"]["cases"][case]["blocks"]
    weights = flat("init").double()
    for step, error in enumerate(VALUES["core/error"]):
        weights += kalman.update(flat("h", step).double(), float(error))
        torch.testing.assert_close(weights, flat(case, step), atol=1e-11, rtol=0)
        assert kalman.forgetting == pytest.approx(VALUES[f"core/{case}/lambda"][step], abs=1e-14)
    state, scale = kalman.state(), kalman.counters()[1]
    blocks = [(state[f"base/{index}"], state[f"pending/{index}"]) for index in range(len(kalman.sizes))]
    diagonals = scale * torch.cat([(base - pending.T @ pending).diagonal() for base, pending in blocks])
    np.testing.assert_allclose(diagonals, VALUES[f"core/{case}/P_diag"], atol=1e-11)


def test_deferred_corrections_equal_the_plain_formula():
    generator = torch.Generator().manual_seed(0)
    kalman = LKF([torch.Size([9])], kf_blocksize=9, rule="deepmd")
    kalman.allocate(CPU)
    covariance = torch.eye(9, dtype=torch.float64)
    for _ in range(30):
        h, forgetting = torch.randn(9, generator=generator, dtype=torch.float64), kalman.forgetting
        gain = covariance @ h
        weight = 1 / (forgetting + h @ gain)
        covariance = (covariance - weight * torch.outer(gain, gain)) / forgetting
        torch.testing.assert_close(kalman.update(h, 0.3), 0.3 * weight * gain, atol=1e-12, rtol=0)


class Toy(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        for name in CASES["toy"]["parameters"]:
            self.register_parameter(name, nn.Parameter(torch.tensor(VALUES[f"toy/init/{name}"], dtype=dtype)))

    def forward(self, coord):
        z = torch.tanh(coord @ self.W.T + self.b)
        force = -((1 - z**2) * self.v) @ self.W
        return {
            "energy": (z @ self.v + self.c).sum(1, keepdim=True),
            "force": force,
            "clean_coord": coord + z @ self.U.T,
        }


class ToyTask(Supervised):
    def __init__(self, case):
        super().__init__(None, {"": DatasetsOptions(train=[])})
        self.case = case

    def loss_sums(self, model, batch):
        return {"main": model(batch["coord"])["energy"].sum()}

    def measurements(self, progress, num_groups, group_size):
        groups = VALUES["toy/atom_index"][progress.step]
        if self.case != "energy_force":
            return [Measurement("denoise", partial(self.group, "clean_coord", atoms)) for atoms in groups]
        forces = [Measurement("f", partial(self.group, "force", atoms)) for atoms in groups]
        return [Measurement("e", partial(self.group, "energy", slice(None))), *forces]

    def group(self, label, atoms, model, batch):
        residual = (batch[label] - model(batch["coord"])[label]) / batch["coord"].shape[1]
        if self.case == "denoise_masked":  # The peer zeroes the residual and keeps its gradient.
            residual = residual - residual.detach() * (1 - batch["coord_mask"][..., None])
        return list(residual[:, atoms].flatten(1))


@pytest.mark.reference
@pytest.mark.parametrize("case", ["energy_force", "denoise", "denoise_masked"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-5)])
def test_whole_steps_match_the_reference(case, dtype, tolerance):
    toy, total = Toy(dtype), CASES["toy"]["numb_steps"]
    options = {key: value for key, value in CASES["toy"].items() if key.startswith("kf_")} | FILTER
    model = ShardedModel(toy, World(device=CPU), Training())
    kalman = LKF([p.shape for p in toy.parameters()], **options)
    rule = KalmanRule(model, kalman, UpdateDiagnostics(model, Diagnostics(), every_steps=1))
    for step in range(total):
        labels = ("coord", "energy", "force", "clean_coord", "coord_mask")
        batch = {label: torch.tensor(VALUES[f"toy/{label}"][step], dtype=dtype) for label in labels}
        progress = Progress(step=step, total_steps=total, lr_ratio=1, source="", update_key=0)
        rule.update(
            ToyTask(case), [MicroBatch(batch, {"main": 1}, False)], replace(progress, counts={"main": 1})
        )
        for name, weight in toy.named_parameters():
            np.testing.assert_allclose(
                weight.detach(), VALUES[f"toy/{case}/{name}"][step], atol=tolerance, rtol=0
            )


def test_too_much_memory_is_refused_with_a_size_that_fits():
    kalman = LKF([torch.Size([1000, 1000])], kf_blocksize=5120)
    with pytest.raises(runner.InputError, match=r"need 41\.0 GB.*kf_blocksize=160 fits"):
        kalman.refuse_above(2 * 10**9, num_ranks=1)
    assert kalman.bytes_needed(1, 160) <= 2 * 10**9
    kalman.refuse_above(11 * 10**9, num_ranks=4)


@pytest.mark.slow
def test_stays_stable_for_4000_updates_in_float32_and_beats_adam(tmp_path):
    def error(name, *keys):
        config = compose(
            tmp_path / name, f"optimizer={name}", "training.steps=1000", "training.batch_size=8", *keys
        )
        config["validation"]["every_steps"] = 250
        runner.run(own(config, {"_target_": "Net", "width": 32}, count=2000))
        return [row["loss"] for row in rows(tmp_path / name) if row["split"] == "val"]

    kalman = error("lkf")
    assert kalman[-1] < kalman[0]
    assert kalman[-1] < error("adam", "schedule.start_lr=1e-2")[-1] / 4
