"""Chemists' files, and what their keys and units mean."""

import gzip
import json
import lzma

import ase
import ase.db
import ase.io
import numpy as np
import pytest
import torch
import yaml
from ase.calculators.singlepoint import SinglePointCalculator

import runner
from runner.contracts import InputError
from runner.domains.atomistic import Atoms
from runner.domains.atomistic.data.extxyz import parse_keys
from runner.domains.atomistic.data.frames import Field, FrameReader
from tests.domains.atomistic import harness
from tests.domains.atomistic.harness import TINY_RUN, random_frame, write_system, xyz
from tests.support.folders import real_data
from tests.support.marks import slow
from tests.support.runs import assert_same_bits, cli, summary, train, weights

LABELS = [Field("energy", False, 1), Field("force", True, 3), Field("virial", False, 9)]
HARTREE, BOHR, KCAL = 27.211386245988, 0.529177210903, 4184 / 96485.33212
FRAMES = [random_frame(seed, virial=(3, 3)) for seed in range(4)]
for each in FRAMES:
    each.arrays["virial"] += each.arrays["virial"].T
LONE = "".join(
    f"1\nenergy={energy} config_type=IsolatedAtom\n{name} 0 0 0\n"
    for name, energy in (("H", -13.6), ("O", -2e3))
)


def read(path, **options):
    source = Atoms(train=str(path), **options).train
    reader = FrameReader(harness.NAMES, LABELS, np.ones(3, bool))
    return [reader.read(sample) for sample in source.read(range(len(source)))]


def assert_holds(path, frames=FRAMES, labels=("energy", "force", "virial"), **options):
    for found, wanted in zip(read(path, **options), frames, strict=True):
        assert (found.types.tolist(), found.periodic) == (wanted.types.tolist(), wanted.periodic)
        arrays = found.arrays | {"coord": found.coord} | ({"box": found.box} if any(found.periodic) else {})
        assert found.arrays.keys() == set(labels)
        for name, values in arrays.items():
            np.testing.assert_allclose(values.ravel(), wanted.arrays[name].ravel(), rtol=1e-7, err_msg=name)


def as_atoms(frame):
    arrays = frame.arrays
    atoms = ase.Atoms([harness.NAMES[t] for t in frame.types], arrays["coord"], cell=arrays["box"], pbc=True)
    stress = -arrays["virial"] / atoms.get_volume()
    labels = {
        "energy": 9.0,
        "free_energy": arrays["energy"].item(),
        "forces": arrays["force"],
        "stress": stress,
    }
    atoms.calc = SinglePointCalculator(atoms, **labels)
    return atoms


@pytest.mark.parametrize("name", ["a.traj", "a.db", "a.json"])
def test_what_ase_writes_is_read_with_the_energy_of_the_forces(tmp_path, name):
    ase.io.write(tmp_path / name, list(map(as_atoms, FRAMES)))
    assert_holds(tmp_path / name)
    assert_holds(tmp_path / name, energy_unit="Hartree")
    assert read(tmp_path / name, stored_as={"energy": "energy"})[0].arrays["energy"] == 9


def test_a_database_keeps_its_weights_and_config_types(tmp_path):
    ase.db.connect(tmp_path / "a.db").write(as_atoms(FRAMES[0]), config_type="bulk", config_weight=3.0)
    (sample,) = Atoms(train=str(tmp_path / "a.db")).train.read([0])
    assert sample.config_type() == "bulk"
    assert sample.frames.load(0, ["frame_weight"]).arrays["frame_weight"] == 3


SPELLINGS = {
    "mace": lambda text: text.replace("energy=", "REF_energy=").replace("forces:", "REF_forces:"),
    "nep": lambda text: (
        text.replace("energy=", "Energy=").replace("forces:", "force:").replace("virial", "Virial")
    ),
    "empty values": lambda text: text.replace("Lattice", "a=\"\" b= c='' flag Lattice"),
    "spaces": lambda text: text.replace("=", " = "),
    "fortran": lambda text: text.replace("e+", "D+").replace("e-", "d-"),
    "numbers": lambda text: (
        text.replace("species:S", "Z:I")
        .replace("\nO ", "\n8 ")
        .replace("\nH ", "\n1 ")
        .replace("\nC ", "\n6 ")
    ),
    "both": lambda text: text.replace("energy=", "ref_energy=1 Energy=1 true="),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_of_xyz(tmp_path, spelling):
    (path := tmp_path / "a.xyz").write_text(SPELLINGS[spelling](xyz(FRAMES)))
    assert_holds(path, **{"stored_as": {"energy": "true"}} if spelling == "both" else {})


def test_the_keys_of_a_line():
    line = (
        r'''a=[[1, 2], [3,4]] "b c"="say \"hi\"" d={5 6} e=_x f= g=7 h i="_JSON [[8, 9]]" j='' k="bulk, 2"'''
    )
    assert {key: values.tolist() for key, values in parse_keys(line).items()} == {
        **{"a": list("1234"), "b c": ['say "hi"'], "d": ["5", "6"], "e": ["_x"], "f": [""], "g": ["7"]},
        **{"i": ["8", "9"], "j": [""], "k": ["bulk, 2"]},
    }


def test_compressed_files_folders_and_patterns(tmp_path):
    (folder := tmp_path / "data [1]" / "deep").mkdir(parents=True)
    (folder.parent / "a.xyz.gz").write_bytes(gzip.compress(xyz(FRAMES[:2]).encode()))
    (folder / "b.extxyz.xz").write_bytes(lzma.compress(xyz(FRAMES[2:3]).encode()))
    ase.io.write(folder / "c.traj", as_atoms(FRAMES[3]))
    for stray in ("notes.txt", "._a.xyz"):
        (folder / stray).write_text("not frames")
    assert_holds(folder.parent)
    assert_holds(folder.parent / "**" / "*xyz*", FRAMES[:3])
    (folder.parent / "a.xyz.gz").write_bytes(gzip.compress(xyz(FRAMES).encode())[:-30])
    with pytest.raises(InputError, match=r"a\.xyz\.gz: cannot be unpacked"):
        read(folder.parent)


def test_raw_systems(tmp_path):
    frames = [frame._replace(types=FRAMES[0].types) for frame in FRAMES]
    write_system(tmp_path, frames)
    for file in (tmp_path / "set.000").iterdir():
        np.savetxt(tmp_path / f"{file.stem}.raw", np.load(file))
        file.unlink()
    (tmp_path / "set.000").rmdir()
    assert_holds(tmp_path, frames)


@pytest.mark.parametrize("names", [("z", "R", "E", "F"), ("nuclear_charges", "coords", "energies", "forces")])
def test_md17_is_in_kcal(tmp_path, names):
    frames = [frame._replace(types=FRAMES[0].types, periodic=(False,) * 3) for frame in FRAMES]
    coord, energy, force = (
        np.stack([f.arrays[name] for f in frames]) for name in ("coord", "energy", "force")
    )
    for unit, options in ((KCAL, {}), (1, {"energy_unit": "eV"})):
        arrays = np.array([8, 1, 6])[frames[0].types], coord, energy / unit, force / unit
        np.savez(tmp_path / "a.npz", **dict(zip(names, arrays, strict=True)), info=np.array([{}]))
        assert_holds(tmp_path / "a.npz", frames, ("energy", "force"), **options)


def in_atomic_units(frame):
    scales = {"coord": BOHR, "box": BOHR, "energy": HARTREE, "force": HARTREE / BOHR, "virial": HARTREE}
    return frame._replace(arrays={name: values / scales[name] for name, values in frame.arrays.items()})


def test_units_are_declared_or_given(tmp_path):
    frames, options = list(map(in_atomic_units, FRAMES)), {"energy_unit": "Hartree", "length_unit": "Bohr"}
    (path := tmp_path / "a.xyz").write_text(xyz(frames))
    assert_holds(path, **options)
    assert_holds(write_system(tmp_path / "system", frames[:1]), FRAMES[:1], **options)
    path.write_text(xyz(frames, "energy-unit=hartree force-unit=Hartree/Bohr length-unit=bohr"))
    assert_holds(path)
    assert_holds(path, energy_unit="kJ/mol")
    path.write_text(xyz(frames, "force-unit=hartree"))
    with pytest.raises(InputError, match="frame 0: 'hartree' is no known unit of force"):
        read(path)


def test_a_stress_of_six_numbers_must_agree_with_the_virial(tmp_path):
    frame, path = FRAMES[0], tmp_path / "a.xyz"
    gigapascals = as_atoms(frame).get_stress() * 160.21766208
    keys = f'stress="{" ".join(map(str, gigapascals))}"'
    path.write_text(xyz([frame], f"{keys} stress-unit=GPa"))
    assert_holds(path, [frame])
    path.write_text(xyz([frame], f"{keys} stress-unit=GPa").replace("virial=", "other="))
    assert_holds(path, [frame])
    path.write_text(xyz([frame], keys))
    with pytest.raises(InputError, match="frame 0: its virial is not −volume × stress"):
        read(path)
    assert_holds(path, [frame], stored_as={"virial": "virial"})


def test_two_energies_need_a_choice(tmp_path):
    (path := tmp_path / "a.xyz").write_text(xyz(FRAMES, "REF_energy=5"))
    with pytest.raises(InputError, match=r"'energy' and 'REF_energy' differ.*stored_as\.energy=REF_energy"):
        read(path)
    assert read(path, stored_as={"energy": "REF_energy"})[0].arrays["energy"] == 5


@pytest.mark.parametrize("optimizer", ["adam", slow("lkf")])
def test_a_frame_of_weight_zero_moves_nothing(tmp_path, optimizer):
    for name, scale in (("a", 1), ("b", 1000)):
        wild = FRAMES[3]._replace(
            arrays=FRAMES[3].arrays | {n: scale * FRAMES[3].arrays[n] for n in ("energy", "force")}
        )
        (path := tmp_path / f"{name}.xyz").write_text(
            xyz(FRAMES[:3], "Weight=2") + xyz([wild], "config_weight=0")
        )
        train(
            tmp_path / name,
            *TINY_RUN,
            f"data.train={path}",
            f"optimizer={optimizer}",
            "training.batch_size=4",
        )
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), atol=0, rtol=0)


def test_weights_multiply_their_terms(tmp_path):
    def terms(*texts):
        (path := tmp_path / "a.xyz").write_text("".join(texts))
        built = harness.build(source := Atoms(train=str(path)).train)
        return [built.terms(built.collate(source.read([index]))) for index in range(2)]

    plain = terms(xyz(FRAMES[:2]))
    weighted = terms(xyz(FRAMES[:1], "config_weight=3 config_forces_weight=0.5"), xyz(FRAMES[1:2]))
    for before, after, factors in zip(plain, weighted, [{"e": 3, "f": 1.5}, {}], strict=True):
        torch.testing.assert_close(
            after, {name: factors.get(name, 1) * value for name, value in before.items()}
        )


@pytest.mark.slow
def test_vacuum_energies_last_through_training_and_fine_tuning(tmp_path):
    (path := tmp_path / "a.xyz").write_text(LONE + xyz(FRAMES))
    (bare := tmp_path / "b.xyz").write_text(xyz(FRAMES[:1]))
    train(tmp_path / "a", *TINY_RUN, f"data.train={path}", "training.final_bias=change")
    start = [
        f"init_from={tmp_path / 'a'}",
        "init.architecture=true",
        f"data.train={bare}",
        "training.steps=0",
    ]
    train(tmp_path / "kept", *TINY_RUN, *start, "init.bias=keep")
    train(tmp_path / "moved", *TINY_RUN, *start, "init.bias=change")
    energies = [
        runner.load(tmp_path / run).predict(["H"], [[0, 0, 0]])["energy"] for run in ("a", "kept", "moved")
    ]
    assert energies[:2] == pytest.approx([-13.6] * 2, abs=1e-12) and energies[2] != pytest.approx(-13.6)
    path.write_text(LONE + LONE.replace("13.6", "13.7") + xyz(FRAMES))
    with pytest.raises(InputError, match=r"frame 2: this IsolatedAtom gives H -13\.7"):
        train(tmp_path / "twice", *TINY_RUN, f"data.train={path}")


def test_the_baseline_ignores_a_pinned_bias(tmp_path):
    (path := tmp_path / "a.xyz").write_text(xyz(FRAMES))
    keys = [*TINY_RUN, f"data.train={path}", f"data.val={path}", "training.steps=0"]
    plain = train(tmp_path / "a", *keys)
    pinned = train(tmp_path / "b", *keys, "model.preset_out_bias={H:9,O:9,C:9}")
    assert pinned["val"]["baseline/rmse_e"] == plain["val"]["baseline/rmse_e"]


def test_unlabelled_frames_and_ignored_inputs_are_named(tmp_path, capsys):
    bare = xyz(FRAMES[1:3]).replace("energy=", "a=").replace("forces:", "b:")
    (path := tmp_path / "a.xyz").write_text(xyz(FRAMES[:1]) + bare)
    train(tmp_path / "a", *TINY_RUN, f"data.train={path}")
    assert (
        f"2 of 3 training frames have no force or energy, and count for nothing: {path}, frame 1, 2"
        in capsys.readouterr().out
    )
    path.write_text(xyz(FRAMES, "fparam=300"))
    keys = [*TINY_RUN, f"data.train={path}", f"init_from={tmp_path / 'a'}", "init.fresh=[fitting]"]
    with pytest.raises(InputError, match=r"The data has fparam.*numb_fparam=0"):
        train(tmp_path / "b", *keys)
    assert train(tmp_path / "c", *keys, "model.fitting.numb_fparam=0")["status"] == "finished"


@pytest.mark.slow
def test_a_held_out_fraction_is_fixed_and_never_trained_on(tmp_path, capsys):
    (path := tmp_path / "a.xyz").write_text(LONE + xyz([random_frame(seed) for seed in range(10)]))
    data = Atoms(train=str(path), val_fraction=0.3)
    trained, held_out = ([s.number for s in each.read(range(len(each)))] for each in (data.train, data.val))
    assert sorted(trained + held_out) == list(range(12)) and len(held_out) == 3 and min(held_out) > 1
    keys = [*TINY_RUN, f"data.train={path}", "data.val_fraction=0.3"]
    scores = [train(tmp_path / str(seed), *keys, f"seed={seed}")["val"] for seed in range(2)]
    forces = [frame.arrays["force"] for number, frame in enumerate(read(path)) if number in held_out]
    assert [each["baseline/rmse_f"] for each in scores] == pytest.approx(
        [np.sqrt(np.mean(np.square(forces)))] * 2
    )
    assert "also trained on" not in capsys.readouterr().out

    (tmp_path / "copies.xyz").write_text(xyz([random_frame(number - 2) for number in held_out]))
    for split in ("val", "test"):
        told = cli("evaluate", "0", f"data.{split}=copies.xyz", cwd=tmp_path).stdout
        metrics = json.loads(told.splitlines()[-1])
        for name in ("rmse_e", "rmse_f", "baseline/rmse_e"):
            assert metrics[name] == pytest.approx(scores[0][name], rel=1e-4)
        assert "Warning" not in told


@pytest.mark.slow
def test_a_run_from_before_the_conventions_goes_on_without_them(tmp_path):
    (path := tmp_path / "a.xyz").write_text(LONE + xyz(FRAMES, "config_weight=7 energy-unit=hartree"))
    keys = [*TINY_RUN, f"data.train={path}", "model.keep_all_neighbours=false"]
    train(tmp_path / "unbroken", *keys, "data.conventions=false")
    train(tmp_path / "old", *keys, "data.conventions=false", "training.stop_at_step=1")
    config = yaml.safe_load((stored := tmp_path / "old" / "config.yaml").read_text())
    del config["format"], config["training"]["pipeline_parallel"], config["data"]["conventions"]
    stored.write_text(yaml.safe_dump(config))
    cli("resume", "old", "training.stop_at_step=2", cwd=tmp_path)
    runner.run(config | {"training": config["training"] | {"stop_at_step": None}})
    assert_same_bits(tmp_path / "old", tmp_path / "unbroken")
    cli(
        "--config-path",
        "old",
        "--config-name",
        "config",
        "run_dir=again",
        "training.stop_at_step=null",
        cwd=tmp_path,
    )
    assert_same_bits(tmp_path / "again", tmp_path / "unbroken")


REAL = {
    "solvent_xtb_train_200.xyz": 2.2272,
    "solvent_liquid.xyz": 1.6991,
    "md17_ethanol.npz": 21.530 * KCAL,
    "OUTCAR.h2o.md.10": 0.6496,
    "vasprun.h2o.md.10.xml": 0.6496,
    "OUTCAR.ch4.unconverged": 0.5631,
    "MoS2.traj": 0.0054,
    "water_training.lmdb": None,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_files_train_with_their_force_rms_as_the_baseline(tmp_path, name, capsys):
    path = real_data(f"atoms/{name}")
    names = ["data.stored_as={energy:energy_xtb,force:forces_xtb}"] * ("xtb" in name)
    names += ["data.skip_unconverged=false"]  # The RMS is that of all frames.
    train(tmp_path, *TINY_RUN, f"data.train={path}", f"data.val={path}", "training.batch_size=16", *names)
    baseline = summary(tmp_path)["val"]["baseline/rmse_f"]
    assert baseline == pytest.approx(REAL[name], abs=6e-5) if REAL[name] else 0.7 < baseline < 0.9
    assert ("frames are unconverged" in capsys.readouterr().out) == ("unconverged" in name)


def test_unconverged_steps_are_left_out_and_counted(caplog):
    path = str(real_data("atoms/OUTCAR.ch4.unconverged"))
    source = Atoms(train=path).train
    assert [sample.number for sample in source.read(range(len(source)))] == [2]
    assert f"2 of 3 frames are unconverged, having used all of NELM: {path}, frame 0, 1" in caplog.text
    assert len(Atoms(train=path, skip_unconverged=False).train) == 3


def vasprun(*iterations):
    """One Mo atom, whose steps took so many iterations of the 3 allowed. Their energies count up."""
    rows = "".join(f"<v>{row}</v>" for row in ("3 0 0", "0 3 0", "0 0 3"))
    crystal = f'<crystal><varray name="basis">{rows}</varray></crystal>'
    crystal += '<varray name="positions"><v>0 0 0</v></varray>'
    text = (
        '<modeling><kpoints><varray name="kpointlist"><v>0 0 0</v></varray><varray name="weights"><v>1</v>'
        '</varray></kpoints><parameters><i type="int" name="NELM">3</i></parameters>'
        '<atominfo><array name="atoms"><set><rc><c>Mo</c></rc></set></array></atominfo>'
        f'<structure name="initialpos">{crystal}</structure>'
    )
    for step, count in enumerate(iterations):
        energy = f'<energy><i name="e_fr_energy">{step}</i><i name="e_0_energy">{step}</i></energy>'
        cycles = f"<scstep>{energy}</scstep>" * count
        text += f"<calculation>{cycles}<structure>{crystal}</structure>{energy}</calculation>"
    return f"{text}</modeling>"


def test_only_converged_steps_are_read(tmp_path):
    (path := tmp_path / "vasprun.xml").write_text(vasprun(3, 2, 3, 1))
    source = Atoms(train=str(path)).train
    samples = source.read(range(len(source)))
    assert [frames.load(number, ["energy"]).arrays["energy"] for frames, number in samples] == [1, 3]
    path.write_text(vasprun(3, 3))
    with pytest.raises(InputError, match=r"2 of 2 frames are unconverged.*higher NELM"):
        Atoms(train=str(path))
