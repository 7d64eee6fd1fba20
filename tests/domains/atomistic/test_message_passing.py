"""DPA-3 and MACE: whole runs, recomputed layers, and weights from their own trainers."""

import json
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import runner
from runner.domains import atomistic
from runner.domains.atomistic.model.activations import activation_named
from tests.domains.atomistic import harness
from tests.domains.atomistic.harness import build, random_frame, write_system
from tests.support.folders import real_data
from tests.support.marks import slow
from tests.support.presets import TINY_DPA3, TINY_MACE
from tests.support.runs import assert_same_result, compose, train, train_all, weights

CHECKPOINTS = Path(__file__).parent / "checkpoints"
RUNS = {"dpa3": TINY_DPA3, "mace": TINY_MACE}
IMPORT = ["experiment=atoms", "init.architecture=true", "init.bias=keep", "training.steps=0"]


@pytest.mark.parametrize(("name", "is_sharded"), [("dpa3", False), slow("dpa3", True), slow("mace", False)])
def test_recomputed_layers_change_nothing(tmp_path, name, is_sharded):
    keys = [*RUNS[name], "training.precision=fp64", "training.steps=2", "model.training_range=false"]
    train(tmp_path / "plain", *keys)
    config = compose(tmp_path / "recomputed", *keys, "training.activation_checkpointing=true")
    if is_sharded:
        config["training"]["zero_stage"] = 3
        train_all([config], 2)
    else:
        runner.run(config)
    assert_same_result(tmp_path / "recomputed", tmp_path / "plain", 1e-8 if is_sharded else 1e-10)


def test_a_recomputed_layer_keeps_only_its_inputs_and_their_gradients():
    def bytes_kept(depth, recomputes):
        built = build([random_frame(0)], model=harness.TINY_DPA3 | {"nlayers": depth})
        built.model.descriptor.recomputes, kept = recomputes, weakref.WeakSet()

        class Held:
            def __init__(self, tensor):
                self.tensor = tensor
                kept.add(self)

        with torch.autograd.graph.saved_tensors_hooks(Held, lambda held: held.tensor):
            loss = built.loss(built.batch([random_frame(0, 27)]))
        assert loss.requires_grad
        return sum({h.tensor.data_ptr(): h.tensor.untyped_storage().nbytes() for h in kept}.values())

    plain, recomputed = (bytes_kept(6, flag) - bytes_kept(4, flag) for flag in (False, True))
    assert recomputed < plain / 5


@pytest.mark.parametrize("name", ["silu", "silut:0.5", "custom_silu"])
def test_the_quick_activation_has_the_plain_ones_derivatives(name):
    x = torch.linspace(-5, 5, 24, dtype=torch.float64, requires_grad=True)
    quick = activation_named(name, True)
    torch.testing.assert_close(quick(x), activation_named(name)(x))
    assert torch.autograd.gradcheck(quick, x) and torch.autograd.gradgradcheck(quick, x)


def test_a_hessian_loss_has_the_gradient_of_finite_differences():
    frame = random_frame(0, 3, hessian=(9, 9))
    built = build([frame], atomistic.EnerLoss(start_pref_h=1e3, limit_pref_h=1e3), harness.TINY_DPA3)
    built.model.descriptor.recomputes = True
    batch, bias = built.batch([frame]), built.model.descriptor.edge_embd.bias
    slope, losses = built.gradients(built.loss(batch))["descriptor.edge_embd.bias"][0], []
    for step in (1e-6, -2e-6):
        bias.data[0] += step
        losses.append(built.loss(batch).item())
    assert slope.item() == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5)


def test_a_charge_outside_the_table_is_refused():
    model = build(
        [random_frame(0)], model=harness.TINY_DPA3 | {"add_chg_spin_ebd": True, "default_chg_spin": [0, 1]}
    ).model
    pair = ["O", "H"], [[0, 0, 0], [1, 0, 0]]
    assert model.predict(*pair, charge_spin=[-1, 1])["energy"] != model.predict(*pair)["energy"]
    with pytest.raises(runner.InputError, match=r"charge_spin is 0\.5, 1"):
        model.predict(*pair, charge_spin=[0.5, 1])


@pytest.mark.parametrize(
    ("file", "branch", "asked"),
    [
        ("single", "Default", None),
        slow("multitask", "water_a", "water_a"),
        slow("multitask", "water_b", "Liquid"),
    ],
)
def test_deepmds_checkpoints_give_its_errors_and_forces(tmp_path, file, branch, asked):
    water = real_data("deepmd/water/data_3")
    stored = json.loads((CHECKPOINTS / f"dpa3_{file}.json").read_text("utf-8"))
    keys = [f"init_from={CHECKPOINTS}/dpa3_{file}.pt", f"init.branch={asked or 'null'}"]
    scores = train(tmp_path, *IMPORT, *keys, f"data.train={water}", f"data.val={water}")["val"]
    expected, ours = stored["branches"][branch], runner.load(tmp_path).predict(**stored["frame"])
    assert {key: scores[key] for key in expected["dp_test"]} == pytest.approx(expected["dp_test"], rel=1e-4)
    assert ours["energy"][0] == pytest.approx(expected["energy"], abs=1e-4)
    for name in ("force", "virial"):
        np.testing.assert_allclose(
            ours[name].ravel(), np.ravel(expected[name]), atol=1e-4 * np.abs(expected[name]).max()
        )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:An atom has more neighbours")
def test_a_model_that_was_trained_with_edges_dropped_drops_them_and_says_so(tmp_path):
    keys = [*TINY_DPA3, "training.precision=fp64"]
    trained = train(tmp_path / "a", *keys, "model.a_sel=4", "model.keep_all_neighbours=false")["val"]
    keys += [f"init_from={tmp_path}/a", "init.bias=keep", "training.steps=0"]
    assert train(tmp_path / "same", *keys)["val"] == trained
    assert "The farthest are dropped" in (tmp_path / "same/run.log").read_text()
    assert train(tmp_path / "all", *keys, "model.keep_all_neighbours=true")["val"] != trained


@pytest.mark.slow
def test_several_tasks_go_on_from_deepmds_branches(tmp_path):
    data = write_system(tmp_path / "data", [random_frame(seed) for seed in range(2)], ["O", "H", "S"])
    keys = [*IMPORT, f"init_from={CHECKPOINTS}/dpa3_multitask.pt", f"data.train={data}", f"data.val={data}"]
    with pytest.raises(runner.InputError, match=r"init\.branch.*water_b, water_a"):
        train(tmp_path / "none", *keys)
    tasks = {"tasks": {"water_a": {}, "water_b": {}, "new": {}}, "shared": ["descriptor", "fitting.nets"]}
    runner.run(compose(tmp_path / "all", *keys) | tasks)
    train(tmp_path / "one", *keys, "init.branch=water_b")
    frame = ["O", "H", "H"], [[0, 0, 0], [1, 0, 0], [0, 1, 0.2]]
    alone, beside = runner.load(tmp_path / "one"), runner.load(tmp_path / "all", branch="water_b")
    np.testing.assert_array_equal(alone.predict(*frame)["force"], beside.predict(*frame)["force"])
    assert alone.type_map == ["H", "C", "N", "O", "S"]
    codes = [weights(tmp_path / "all")[f"tasks.{name}.fitting.case_code"] for name in tasks["tasks"]]
    assert torch.stack(codes).sum(0).tolist() == [1, 1, 1]
    assert runner.run(compose(tmp_path / "trained", *keys, "training.steps=3") | tasks)["step"] == 3


@pytest.mark.slow
def test_mace_starts_from_its_state_dict_and_gives_its_forces(tmp_path):
    import ase.build

    options = {
        "type_map": ["Cu", "Ag", "Au"],
        "rcut": 4.5,
        "hidden_irreps": "2x0e",
        "max_ell": 1,
        "correlation": 2,
    }
    with harness.default_dtype(torch.float64):
        theirs = atomistic.Mace(**options, radial_MLP=[32, 32], avg_num_neighbors=7.0).model
        theirs.scale_shift.scale.fill_(2.5)
        theirs.atomic_energies_fn.atomic_energies.fill_(-3.0)
        torch.save(theirs.state_dict(), tmp_path / "mace.pt")
        from mace.calculators import MACECalculator

        atoms = ase.build.bulk("Cu", cubic=True)
        atoms.symbols[0] = "Au"
        atoms.rattle(0.1)
        expected = MACECalculator(models=[theirs], default_dtype="float64").get_forces(atoms)
    keys = [*TINY_MACE, f"init_from={tmp_path}/mace.pt", "training.steps=0", "training.precision=fp64"]
    keys += ["model.elements=[Au,Ag,Cu]", "model.avg_num_neighbors=7", "model.training_range=false"]
    train(tmp_path / "run", *keys)
    np.testing.assert_allclose(atomistic.Calculator(tmp_path / "run").get_forces(atoms), expected, atol=1e-12)
    for key, message in {
        "model.rcut=4": "the weights are for 4.5 Å",
        "model.avg_num_neighbors=null": "state dict",
    }.items():
        with pytest.raises(runner.InputError, match=message):
            train(tmp_path / "refused", *keys, key)
