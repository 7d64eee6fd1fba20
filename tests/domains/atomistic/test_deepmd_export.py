"""Both ways between here and DeePMD-kit."""

import io
import json
import os
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import runner
from runner.contracts import InputError
from runner.domains import atomistic
from runner.domains.atomistic.data import StoredFrame
from runner.domains.atomistic.export import for_deepmd
from tests.domains.atomistic import harness
from tests.domains.atomistic.harness import TINY_RUN, random_frame, write_system
from tests.support.peers import peers_python
from tests.support.runs import cli, train

ELEMENTS = ["O", "H", "C", "N", "S", "F", "P", "B"]
DPA1 = harness.TINY_DPA1 | {"tebd_dim": 8}
DPA3 = harness.TINY_DPA3 | {"n_dim": 8, "nlayers": 2}
MODELS = {"se_a": harness.TINY, "dpa1": DPA1, "dpa1_v2": DPA1 | harness.V2, "dpa3": DPA3}
HEAD = harness.TINY["fitting"]
OPTIONS = {
    "one_side": harness.TINY | {"type_one_side": True, "resnet_dt": True, "activation_function": "gelu"},
    "vacuum": harness.TINY | {"vacuum_energies": {"H": -13.6}},
    "excluded": harness.TINY | {"exclude_types": [["O", "O"]], "atom_exclude_types": ["C"]},
    "apart": DPA1 | harness.V2 | {"pair_exclude_types": [["O", "H"]], "type_one_side": True, "attn_layer": 0},
    "case": DPA3 | {"sel_reduce_factor": 10, "fitting": HEAD | {"dim_case_embd": 3, "case_index": 1}},
    "charged": DPA3 | {"add_chg_spin_ebd": True, "default_chg_spin": [1, 2], "update_angle": False},
}
OTHERS = {
    "inputs": (harness.TINY, atomistic.EnerLoss, {"fparam": 2, "aparam": (8, 1)}),
    "spin": (
        harness.TINY | {"spin": {"use_spin": [True, False, False]}},
        atomistic.EnerSpinLoss,
        {"spin": (8, 3), "force_mag": (8, 3)},
    ),
    "dipole": (harness.TINY, atomistic.TensorLoss, {"dipole": 3}),
    "polarizability": (harness.TINY, atomistic.TensorLoss, {"polarizability": 9}),
    "dos": (DPA1, lambda: atomistic.DosLoss(start_pref_dos=1, limit_pref_dos=1), {"dos": 5}),
    "gap": (DPA3, atomistic.PropertyLoss, {"gap": 2}),
}
CASES = {
    f"{n}_{count}": (model, atomistic.EnerLoss, {}, count)
    for n, model in MODELS.items()
    for count in (2, 4, 8)
}
CASES |= {name: (model, atomistic.EnerLoss, {}, 3) for name, model in OPTIONS.items()}
CASES |= {name: (*case, 3) for name, case in OTHERS.items()} | {
    "single": (DPA1 | harness.V2, atomistic.EnerLoss, {}, 3)
}


def frames_of(count, **labels):
    return [
        random_frame(seed, 8, virial=9, **labels)._replace(types=np.arange(8) % count) for seed in range(2)
    ]


def dp(folder, lines):
    python = peers_python()
    (folder / "commands").write_text("\n".join(lines))
    script, environment = Path(__file__).with_name("deepmd_side.py"), os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(
        [python, script, "commands"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-3000:]


def predictions(model, frames, key):
    names = [field.name for field in model.rules.inputs() if field.name in frames[0].arrays]
    inputs = [(np.array(model.type_map)[f.types], f.arrays["coord"], f.arrays["box"]) for f in frames]
    return np.ravel(
        [
            model.predict(*x, **{n: f.arrays[n] for n in names})[key]
            for x, f in zip(inputs, frames, strict=True)
        ]
    )


def detailed(folder, name, suffix):
    """The second half of the columns that `dp test -d` writes."""
    return np.hsplit(np.loadtxt(folder / f"{name}{suffix}", ndmin=2), 2)[1].ravel()


@pytest.mark.slow
def test_dp_test_gives_our_predictions(tmp_path):
    models, lines = {}, []
    for name, (model, loss, labels, count) in CASES.items():
        frames, dtype = frames_of(count, **labels), torch.float32 if name == "single" else torch.float64
        built = harness.build(harness.source_of(frames, ELEMENTS[:count]), loss(), model, dtype=dtype)
        models[name] = built.model, frames
        (tmp_path / f"{name}.dp").write_bytes(for_deepmd.export(built.model, b"", Path("a.dp"), None)[0])
        write_system(tmp_path / name, frames, ELEMENTS[:count])
        lines += [f"convert-backend {name}.dp {name}.pth", f"test -m {name}.pth -s {name} -d {name}"]
    dp(tmp_path, [*lines, "model-devi -m se_a_4.pth dpa1_v2_4.pth -s se_a_4 -o devi.out"])
    for name, (model, frames) in models.items():
        files = {"energy": ".e.out", "force": ".fr.out" if name == "spin" else ".f.out"}
        files = (
            files
            if model.predicts_energy
            else {name: {"dos": ".dos.out.0", "gap": ".property.out.0"}.get(name, ".out")}
        )
        for key, suffix in files.items():
            ours = predictions(model, frames[: 1 if suffix.endswith(".0") else None], key)
            tolerance = 1e-4 if name == "single" else 1e-7
            np.testing.assert_allclose(
                detailed(tmp_path, name, suffix), ours, atol=tolerance, err_msg=f"{name} {key}"
            )
    forces = [predictions(*models[name], "force").reshape(2, 8, 3) for name in ("se_a_4", "dpa1_v2_4")]
    largest = np.sqrt(np.var(forces, 0).sum(2)).max(1)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "devi.out")[:, 4], largest, rtol=1e-5)


@pytest.mark.slow
def test_dp_compress_takes_the_export(tmp_path):
    if not list(peers_python().parents[1].glob("lib/*/site-packages/deepmd/lib/libdeepmd_op_pt.*")):
        pytest.skip("needs DeePMD-kit's C++ operators, which its wheel has")
    frames, models, lines = frames_of(3), {}, []
    write_system(tmp_path / "data", frames, ELEMENTS[:3])
    for name, options in (("se_a", harness.TINY), ("dpa1_v2", DPA1 | harness.V2 | {"attn_layer": 0})):
        models[name] = harness.build(harness.source_of(frames, ELEMENTS[:3]), model=options).model
        (tmp_path / f"{name}.dp").write_bytes(for_deepmd.export(models[name], b"", Path("a.dp"), None)[0])
        lines += [f"convert-backend {name}.dp {name}.pth", f"--pt compress -i {name}.pth -o small_{name}.pth"]
        lines += [f"test -m small_{name}.pth -s data -d {name}"]
    dp(tmp_path, lines)
    for name, model in models.items():
        ours = predictions(model, frames, "force")
        np.testing.assert_allclose(detailed(tmp_path, name, ".f.out"), ours, atol=1e-6, err_msg=name)


def test_the_file_has_the_shortest_distance_of_the_data():
    dimers = [
        StoredFrame(np.arange(2), (False,) * 3, random_frame(0, 2).arrays | {"coord": np.diag([0, r, 0])[:2]})
        for r in (1.5, 1.25)
    ]
    content = for_deepmd.export(harness.build(dimers).model, b"", Path("a.dp"), None)[0]
    with h5py.File(io.BytesIO(content)) as file:
        assert file[json.loads(file.attrs["json"])["@variables"]["min_nbor_dist"]][()] == 1.25


@pytest.mark.slow
def test_its_checkpoints_give_its_forces(tmp_path):
    cases, lines = [(name, count) for name in MODELS for count in (2, 4, 8)], []
    for name, count in cases:
        case, frames = f"{name}_{count}", frames_of(count)
        model = harness.build(harness.source_of(frames, ELEMENTS[:count]), model=MODELS[name]).model
        (tmp_path / "a.dp").write_bytes(for_deepmd.export(model, b"", Path("a.dp"), None)[0])
        with h5py.File(tmp_path / "a.dp") as file:
            script = json.loads(file.attrs["json"])["model_def_script"]
        training = {"training_data": {"systems": [case], "batch_size": 1}, "numb_steps": 1, "save_ckpt": case}
        document = {
            "model": script,
            "loss": {"type": "ener"},
            "learning_rate": {"start_lr": 1e-3, "stop_lr": 1e-4},
            "training": training,
        }
        (tmp_path / f"{case}.json").write_text(json.dumps(document))
        write_system(tmp_path / case, frames, ELEMENTS[:count])
        lines += [f"--pt train {case}.json --skip-neighbor-stat", f"test -m {case}.pt -s {case} -d {case}"]
    # Its training leaves a setting behind that `dp test` cannot run with.
    dp(tmp_path, lines[::2])
    dp(tmp_path, lines[1::2])
    for name, count in cases:
        place = tmp_path / f"{name}_{count}"
        start = [f"init_from={place}.pt", "init.architecture=true", "init.bias=keep", "training.steps=0"]
        train(f"{place}.run", *TINY_RUN, *start, f"data.train={place}")
        ours = predictions(runner.load(f"{place}.run"), frames_of(count), "force")
        np.testing.assert_allclose(
            ours, detailed(tmp_path, place.name, ".f.out"), atol=1e-7, err_msg=place.name
        )


@pytest.mark.parametrize(
    ("model", "loss", "named"),
    [
        ({"_target_": "tests.domains.atomistic.test_lammps.Gossip"}, atomistic.EnerLoss, "Gossip"),
        (
            harness.TINY | {"short_range": {"zbl": True, "sw_rmax": 1.0}},
            atomistic.EnerLoss,
            "model.short_range",
        ),
        (DPA1 | {"set_davg_zero": False}, atomistic.EnerLoss, "model.set_davg_zero"),
        (harness.TINY, atomistic.DenoiseLoss, "denoise"),
    ],
)
def test_what_it_cannot_express_is_refused_by_name(model, loss, named):
    with pytest.raises(InputError, match=named):
        for_deepmd.export(harness.build(frames_of(3), loss(), model).model, b"", Path("a.dp"), None)


def test_the_command_writes_every_weight(tmp_path):
    train(tmp_path / "run", *TINY_RUN, f"data.train={write_system(tmp_path / 'data', frames_of(3))}")
    told = cli("export", "run", "format=deepmd", "output=model.dp", cwd=tmp_path).stdout
    assert f"dp convert-backend {tmp_path}/model.dp {tmp_path}/model.pth" in told
    with h5py.File(tmp_path / "model.dp") as file:
        stored = {file[name][()].T.tobytes() for name in file}
    assert all(
        each.detach().numpy().tobytes() in stored for each in runner.load(tmp_path / "run").parameters()
    )
