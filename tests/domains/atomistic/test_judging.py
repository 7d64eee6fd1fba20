"""`evaluate`, `predict` and the calculator on any frames, with one model or a committee."""

import json
import shutil

import ase.io
import numpy as np
import pytest
import torch

from runner.domains.atomistic import Calculator
from tests.domains.atomistic import harness
from tests.domains.atomistic.harness import TINY_RUN, random_frame, xyz
from tests.support.marks import slow
from tests.support.runs import cli, summary, train

FRAMES = [random_frame(seed, 4 + seed) for seed in range(5)]
TAGGED = xyz(FRAMES[:2], 'config_type="bulk, hot" note="a \\"b\\"" id=7') + xyz(FRAMES[2:])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three runs whose training file is gone."""
    folder = tmp_path_factory.mktemp("judging")
    (folder / "train.xyz").write_text(xyz(FRAMES))
    (folder / "val.xyz").write_text(TAGGED)
    for seed, name in enumerate("abc"):
        order = [[], ["model.type_map=[C,H,O]", "model.rcut=3"], ["training.ema_decay=0.5"]][seed]
        train(
            folder / name,
            *TINY_RUN,
            f"data.train={folder}/train.xyz",
            f"data.val={folder}/val.xyz",
            f"seed={seed}",
            *order,
        )
    (folder / "train.xyz").unlink()
    return folder


def evaluate(*arguments, cwd):
    return json.loads(cli("evaluate", *arguments, cwd=cwd).stdout.splitlines()[-1])


def force_errors(frames, model):
    return [Calculator(model).get_forces(atoms.copy()) - atoms.get_forces() for atoms in frames]


def rms(arrays):
    return pytest.approx(np.sqrt(np.mean(np.square(np.concatenate(arrays)))), rel=1e-9)


@pytest.mark.slow
def test_a_run_and_its_file_are_scored_without_training_data(folder, tmp_path):
    shutil.copy(folder / "a" / "model.safetensors", tmp_path)
    scores = evaluate("model.safetensors", f"data.val={folder}/val.xyz", cwd=tmp_path)
    assert [each.name for each in tmp_path.iterdir()] == ["model.safetensors"]
    assert scores == pytest.approx(summary(folder / "a")["val"]) == evaluate("a", cwd=folder)
    frames = ase.io.read(folder / "val.xyz", ":")
    errors = force_errors(frames, folder / "a")
    assert scores["config_type/bulk, hot/rmse_f"] == rms(errors[:2])
    assert scores["config_type/Default/rmse_f"] == rms(errors[2:])
    assert scores["element/H/rmse_f"] == rms(
        [e[a.symbols == "H"] for e, a in zip(errors, frames, strict=True)]
    )
    assert "give the files" in cli("evaluate", "model.safetensors", cwd=tmp_path, status=2).stderr
    assert "keeps its options" in cli("evaluate", "a", "model.rcut=2", cwd=folder, status=2).stderr


@pytest.mark.parametrize("keeps_all", ["true", slow("false")])
def test_denser_frames_get_the_calculators_errors(tmp_path, keeps_all):
    (tmp_path / "train.xyz").write_text(xyz(FRAMES))
    (tmp_path / "dense.xyz").write_text(xyz([random_frame(9, 27)]))
    train(
        tmp_path / "a",
        *TINY_RUN,
        f"data.train={tmp_path}/train.xyz",
        f"model.keep_all_neighbours={keeps_all}",
    )
    expected = rms(force_errors(ase.io.read(tmp_path / "dense.xyz", ":"), tmp_path / "a"))
    for model in ("a", "a/model.safetensors"):
        assert evaluate(model, "data.val=dense.xyz", cwd=tmp_path)["rmse_f"] == expected


def test_predict_keeps_keys_and_labels_and_needs_none(folder, tmp_path):
    (tmp_path / "bare.xyz").write_text(
        "2\nProperties=species:S:1:pos:R:3:mol:I:1:tag:S:1\nO 0 0 0 3 x\nH 1 0 0 4 y\n"
    )
    cli("predict", folder / "a" / "model.safetensors", f"data.val=[{folder}/val.xyz,bare.xyz]", cwd=tmp_path)
    first, *_, bare = frames = ase.io.read(tmp_path / "predictions" / "predictions.extxyz", ":")
    assert (first.info["config_type"], first.info["note"], first.info["id"]) == ("bulk, hot", 'a "b"', 7)
    assert first.info["REF_energy"] == FRAMES[0].arrays["energy"].item()
    assert first.arrays["REF_forces"].tolist() == FRAMES[0].arrays["force"].tolist()
    assert (bare.arrays["mol"].tolist(), bare.arrays["tag"].tolist()) == ([3, 4], ["x", "y"])
    np.testing.assert_allclose(np.concatenate(force_errors(frames, folder / "a")), 0, atol=1e-12)


def test_a_committee_gives_the_mean_and_the_deviation(folder, tmp_path):
    members = [folder / name for name in "abc"]
    cli("predict", *members, f"output={tmp_path}", cwd=tmp_path)
    for written in ase.io.read(tmp_path / "predictions.extxyz", ":"):
        atoms, committee = written.copy(), Calculator(members)
        forces = np.array([Calculator(each).get_forces(atoms) for each in members])
        energies = [Calculator(each).get_potential_energy(atoms) for each in members]
        spread = np.sqrt(np.square(forces - forces.mean(0)).sum(2).mean(0))
        ours = [
            committee.get_property(n, atoms)
            for n in ("energy", "forces", "energy_deviation", "force_deviation")
        ]
        filed = [written.get_potential_energy(), written.get_forces(), written.info["energy_deviation"]]
        wanted = [np.mean(energies), forces.mean(0), np.std(energies), spread]
        for found in (ours, [*filed, written.arrays["force_deviation"]]):
            for value, expected in zip(found, wanted, strict=True):
                np.testing.assert_allclose(value, expected, atol=1e-12)
        assert written.info["max_force_deviation"] == pytest.approx(spread.max())


def test_the_calculator_chooses_weights_and_gives_atomic_stresses(folder):
    atoms = ase.io.read(folder / "val.xyz")
    averaged = Calculator(folder / "c", weights="ema").get_potential_energy(atoms)
    assert averaged != Calculator(folder / "c").get_potential_energy(atoms)
    assert averaged == Calculator(next((folder / "c").glob("*ema*.safetensors"))).get_potential_energy(atoms)
    atoms.calc = Calculator(folder / "c")
    np.testing.assert_allclose(atoms.get_stresses().sum(0), atoms.get_stress(), atol=1e-14)


def test_the_parity_plot_has_every_frame_less_the_baseline():
    frames = [
        f._replace(arrays=f.arrays | {"energy": np.array([-100.0]) * np.sum(f.types == 0)}) for f in FRAMES
    ]
    built = harness.build(frames * 20)
    with torch.no_grad():
        examples = built.task.examples(built.model, built.batch(frames, training=False))
    assert built.task.num_examples == 100
    np.testing.assert_allclose([example["e"][0].item() for example in examples], 0, atol=1e-9)
