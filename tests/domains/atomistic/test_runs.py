"""Whole runs: layouts, resuming, real data, and the way from a DeePMD input to molecular dynamics."""

import json

import ase.build
import ase.io
import numpy as np
import pytest
import yaml
from ase import units
from ase.md.verlet import VelocityVerlet

import runner
from runner.domains import atomistic
from tests.domains.atomistic.harness import random_frame, write_system
from tests.support.folders import real_data
from tests.support.marks import slow
from tests.support.runs import assert_same_bits, assert_same_result, cli, compose, summary, train, train_all

REPFLOW = {"e_rcut": 3.0, "e_rcut_smth": 2.0, "e_sel": 9, "a_rcut": 2.0, "a_rcut_smth": 1.5, "a_sel": 4}
REPFLOW |= {"n_dim": 4, "e_dim": 4, "a_dim": 2, "nlayers": 2}
SMALL = ["experiment=potential", "model.neuron=[4,8]", "model.fitting.neuron=[7,7]", "model.axis_neuron=2"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Systems of different size, so that a rank may hold no atom of a type, or no force label."""
    root = tmp_path_factory.mktemp("systems")
    for name, (num_atoms, labels) in {"a": (8, {}), "b": (2, {}), "c": (5, {"force": None})}.items():
        frames = [random_frame(10 * num_atoms + index, num_atoms, **labels) for index in range(4)]
        write_system(root / name, frames)
    data = ["data=atoms", f"data.train={root}", f"data.val={root}", "model.type_one_side=false"]
    return [*SMALL, *data, "training.batch_size=4", "training.steps=4", "logging.every_steps=2"]


@pytest.mark.slow
def test_three_ranks_give_the_weights_of_one(tiny, tmp_path):
    def config(name, optimizer, *more):
        return compose(
            tmp_path / f"{optimizer}-{name}",
            *tiny,
            "training.precision=fp64",
            "model.training_range=false",
            f"optimizer={optimizer}",
            *more,
        )

    def sharded(name, optimizer, stage, *more):
        return config(f"{name}{stage}", optimizer, "training.processes=3", f"sharding={stage}", *more)

    # tests/parallel has every optimizer at every stage. Stage 3 is the one that treats force models apart.
    cases = [("adam", "zero1"), ("ada_muon", "zero2"), ("hybrid_muon", "zero3")]
    cases += [("lkf", "ddp"), ("lkf", "zero3")]
    for optimizer in dict(cases):
        runner.run(config("one", optimizer))
    configs = [sharded("whole", *case) for case in cases]
    resumed = [case for case in cases if case[1] == "zero3"]
    for case in resumed:
        configs += [sharded("resumed", *case, "training.stop_at_step=2"), sharded("resumed", *case)]
    train_all(configs, 3)
    for optimizer, stage in cases:
        assert_same_result(tmp_path / f"{optimizer}-whole{stage}", tmp_path / f"{optimizer}-one")
    for optimizer, stage in resumed:
        assert_same_bits(tmp_path / f"{optimizer}-resumed{stage}", tmp_path / f"{optimizer}-whole{stage}")


@pytest.mark.parametrize(
    "choice", ["model.tabulate=true", *map(slow, ["optimizer=lkf", "loss=denoise", "model=dpa1_v2"])]
)
def test_a_resumed_run_has_the_same_bits(tiny, tmp_path, choice):
    train(tmp_path / "whole", *tiny, choice)
    train(tmp_path / "resumed", *tiny, choice, "training.stop_at_step=2")
    train(tmp_path / "resumed", *tiny, choice)
    assert_same_bits(tmp_path / "resumed", tmp_path / "whole")
    assert (tmp_path / "resumed/lcurve.out").read_text() == (tmp_path / "whole/lcurve.out").read_text()


@pytest.mark.slow
def test_the_baseline_does_not_follow_a_refitted_bias(tiny, tmp_path):
    plain = train(tmp_path / "plain", *tiny)["val"]
    refitted = train(tmp_path / "refitted", *tiny, "training.final_bias=change")["val"]
    assert refitted["rmse_e"] != plain["rmse_e"]
    assert refitted["baseline/rmse_e"] == plain["baseline/rmse_e"]


@pytest.mark.slow
def test_a_run_is_evaluated_and_predicts_unlabelled_frames(tiny, tmp_path):
    scores = train(tmp_path / "run", *tiny, "model.short_range.zbl=true", "model.sel=auto:2")["val"]
    evaluated = json.loads(cli("evaluate", "run", cwd=tmp_path).stdout.splitlines()[-1])
    assert evaluated["rmse_f"] == pytest.approx(scores["rmse_f"])
    (tmp_path / "new.xyz").write_text("2\n\nH 0 0 0\nO 0.9 0 0\n")
    cli("predict", "run", "data.val=new.xyz", cwd=tmp_path)
    atoms = ase.io.read(next(tmp_path.glob("run/**/*.extxyz")))
    expected = atomistic.Calculator(tmp_path / "run").get_forces(atoms)
    np.testing.assert_allclose(atoms.get_forces(), expected, rtol=1e-5)


def test_a_failed_prediction_leaves_the_earlier_one(tiny, tmp_path):
    train(tmp_path / "run", *tiny)
    cli("predict", "run", cwd=tmp_path)
    before = {path: path.read_bytes() for path in (tmp_path / "run/predictions").iterdir()}
    (tmp_path / "new.xyz").write_text("2\n\nH 0 0 0\nO 0.9 0 0\n2\n\nH 0 0 0\nO 0 0 0\n")
    cli("predict", "run", "data.val=new.xyz", cwd=tmp_path, status=2)
    assert {path: path.read_bytes() for path in (tmp_path / "run/predictions").iterdir()} == before


def energy_fluctuation(calculator, femtoseconds):
    atoms = ase.build.bulk("Cu", a=3.8, cubic=True).repeat((2, 1, 1))
    atoms.symbols[::3] = "Au"
    atoms.set_momenta(
        np.random.default_rng(0).normal(size=(8, 3)) * np.sqrt(atoms.get_masses()[:, None] * 0.05)
    )
    atoms.calc = calculator
    steps = VelocityVerlet(atoms, femtoseconds * units.fs).irun(round(160 / femtoseconds))
    return np.std([atoms.get_total_energy() for _ in steps])


@pytest.mark.slow
def test_dynamics_conserve_energy_to_second_order(tmp_path):
    data = ["data.num_train=16", "data.num_val=2", "data.cells=1", "model.sel=auto:2"]
    train(tmp_path, *SMALL, *data, "training.precision=fp64", "training.steps=100")
    calculator = atomistic.Calculator(tmp_path)
    coarse, fine = (energy_fluctuation(calculator, step) for step in (2.0, 1.0))
    assert coarse / fine == pytest.approx(4, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "descriptor",
    [
        {"type": "se_atten_v2", "rcut": 3.0, "neuron": [4], "attn": 4, "trainable": False},
        {"type": "dpa3", "repflow": REPFLOW},
    ],
    ids=["dpa1", "dpa3"],
)
def test_a_converted_input_trains(tmp_path, descriptor):
    write_system(tmp_path / "data", [random_frame(seed) for seed in range(2)])
    deepmd = {
        "model": {
            "type_map": ["H", "C", "O"],
            "descriptor": descriptor,
            "fitting_net": {"neuron": [4], "atom_ener": [-0.5]},
        },
        "training": {
            "training_data": {"systems": "data"},
            "validation_data": {"systems": "data"},
            "numb_steps": 3,
        },
    }
    (tmp_path / "input.json").write_text(json.dumps(deepmd))
    config, _ = atomistic.convert_deepmd(tmp_path / "input.json")
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/input.yaml").write_text("# @package _global_\n" + yaml.safe_dump(config))
    cli("--config-dir", "conf", "experiment=input", "run_dir=run", cwd=tmp_path)
    assert np.genfromtxt(tmp_path / "run/lcurve.out", names=True)["step"] == 3
    assert atomistic.Calculator(tmp_path / "run").model.fitting.bias[0] == -0.5


def weighted(**terms):
    return [f"loss.{end}_pref_{term}={value}" for term, value in terms.items() for end in ("start", "limit")]


SINGLE = "training.batch_size=1"
ENERGY = weighted(e=100, f=100)
OXYGEN_ONLY = ["loss=tensor", "model.atom_exclude_types=[H]"]
SPIN = [
    "loss=ener_spin",
    "loss.start_pref_fr=10000",
    "loss.limit_pref_fr=10",
    "training.steps=1600",
    "schedule.start_lr=2e-2",
    "schedule.stop_lr=1e-3",
]
# `test_data.py` shows that the other formats of these data sets give the same frames.
REAL_DATA = {
    "dipole": ("dipole/train", "dipole/valid", OXYGEN_ONLY, "local_dipole global_dipole"),
    "polar": ("polar/train", "polar/valid", OXYGEN_ONLY, "local_polar global_polar"),
    "dos": ("dos", None, ["loss=dos", *weighted(dos=0.001)], "local_dos global_dos"),
    "fparam": ("fparam", None, [], "f e"),
    "hessian": (
        "hessian",
        None,
        [SINGLE, "model.rcut=3", "training.steps=150", *weighted(e=1, f=100, h=1)],
        "f h",
    ),
    "mixed_type": ("mixed_type/padded", None, [*ENERGY, "training.batch_size=8"], "f e"),
    "property": (
        "property",
        None,
        ["loss=property", "model.fitting.intensive=true", "training.batch_size=8"],
        "property",
    ),
    "spin": ("spin/data_0", "spin/data_2", [SINGLE, *SPIN], "fr fm"),
    "water_virial": ("water_virial", None, [SINGLE, *weighted(e=1, f=100, v=1)], "f v"),
    "denoise": ("water/data_0", "water/data_3", [SINGLE, "loss=denoise"], "coord"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_DATA)
def test_every_head_beats_its_baseline_on_real_data(name, tmp_path):
    root = real_data("deepmd")
    training, validation, choices, metrics = REAL_DATA[name]
    data = ["data=atoms", f"data.train={root / training}", f"data.val={root / (validation or training)}"]
    length = [
        "training.steps=400",
        "validation.every_steps=400",
        "schedule.start_lr=1e-2",
        "schedule.stop_lr=3e-4",
    ]
    scores = train(tmp_path, "experiment=potential", *data, *length, "training.batch_size=2", *choices)["val"]
    for metric in metrics.split():
        assert scores[f"rmse_{metric}"] < scores[f"baseline/rmse_{metric}"], metric


@pytest.mark.slow
def test_water_learns_as_fast_as_in_deepmd(tmp_path):
    water = real_data("deepmd/water")
    data = [f"data.train=[{water}/data_0,{water}/data_1,{water}/data_2]", f"data.val={water}/data_3"]
    train(tmp_path, "experiment=water", *data, "training.steps=200", "schedule.stop_lr=5e-4")
    assert summary(tmp_path)["val"]["rmse_f"] < 0.31
