"""The adapter over DeePMD-kit's DPA-4. Only `convert` works without that package."""

import importlib.util
import json
import multiprocessing

import numpy as np
import pytest
import torch
import yaml

import runner
from runner.contracts import InputError
from runner.domains.atomistic import Calculator, convert_deepmd
from runner.domains.atomistic.families.dpa4.options import DESCRIPTOR, FITTING_NET, Dpa4Options
from tests.domains.atomistic import harness, test_lammps
from tests.domains.atomistic.harness import NAMES, random_frame, write_system
from tests.domains.atomistic.test_deepmd_export import detailed, dp, predictions
from tests.support.runs import assert_same_bits, cli, summary, train

needs_deepmd = pytest.mark.skipif(not importlib.util.find_spec("deepmd"), reason="needs the dpa4 extra")

SIZES = {"channels": 4, "lmax": 1, "n_blocks": 1, "mixing_layers": 1, "n_radial": 4}
MODEL = {"type": "dpa4", "type_map": NAMES, "descriptor": SIZES | {"rcut": 3.0, "seed": 1}, "fitting_net": {}}
TINY = {"_target_": "runner.domains.atomistic.Dpa4", "rcut": 3.0, "descriptor": SIZES}
QUIET = ["logging.plots=false", "logging.tensorboard=false"]
FRAMES = [random_frame(seed, 8, virial=9)._replace(types=np.arange(8) % 3) for seed in range(3)]


def write_input(folder, name, model, **training):
    data = {"training_data": {"systems": ["data"], "batch_size": 1}}
    document = {"model": model, "learning_rate": {"start_lr": 0.03, "stop_lr": 0.01}}
    if tasks := model.get("model_dict"):
        data = {"data_dict": dict.fromkeys(tasks, data), "model_prob": dict.fromkeys(tasks, 0.5)}
        document["loss_dict"] = {task: {"type": "ener"} for task in tasks}
    else:
        document["loss"] = {"type": "ener"}
    (path := folder / f"{name}.json").write_text(json.dumps(document | {"training": data | training}))
    return path


def perturbed(model):
    """A new DPA-4 does not see the geometry yet, since its blocks start as the identity."""
    built, generator = harness.build(FRAMES, model=model), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in built.model.eval().parameters():
            parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
    return built


def two_tasks():
    parts = {"types": NAMES, "body": MODEL["descriptor"] | {"type": "dpa4"}}
    parts["head"] = {"type": "dpa4_ener", "dim_case_embd": 2, "case_film_embd": True}
    task = {"type": "dpa4", "type_map": "types", "descriptor": "body", "fitting_net": "head"}
    return {"shared_dict": parts, "model_dict": {"b": task, "a": task}}


def test_an_input_is_converted_without_a_wall(tmp_path):
    model = MODEL | {"bridging_method": "ZBL", "bridging_r_outer": 1.0, "pair_exclude_types": [[0, 1]]}
    config, notes = convert_deepmd(write_input(tmp_path, "a", model, numb_steps=1))
    assert {"override /model": "dpa4"} in config["defaults"] and config["training"]["precision"] == "fp32"
    assert config["model"] == {
        "type_map": NAMES,
        "rcut": 3.0,
        "descriptor": SIZES | {"exclude_types": [[0, 1]]},
        "fitting_net": {},
        "short_range": {"zbl": False, "bridging": [0.5, 1.0]},
    }
    assert [note.partition(":")[0] for note in notes] == ["model.descriptor.seed"]


def test_tasks_share_its_modules_and_get_their_cases_by_name(tmp_path):
    config, _ = convert_deepmd(write_input(tmp_path, "a", two_tasks(), numb_steps=1))
    assert config["shared"] == [DESCRIPTOR, f"{FITTING_NET}.filter_layers"]
    assert {name: task["model"]["case_index"] for name, task in config["tasks"].items()} == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": {"rank": 4}}, r"model\.lora has no counterpart"),
        ({"spin": {"use_spin": [True, False, False]}}, r"model\.spin has no counterpart"),
        ({"fitting_net": {"type": "property"}}, r"model\.fitting_net\.type=property"),
        ({"fitting_net": {"numb_fparam": 1}}, r"model\.fitting_net\.numb_fparam=1"),
    ],
)
def test_what_the_adapter_lacks_is_refused(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        convert_deepmd(write_input(tmp_path, "a", MODEL | changes, numb_steps=1))


def test_a_key_that_would_be_ignored_is_refused():
    with pytest.raises(InputError, match=r"descriptor\.precision=float64: use training\.precision"):
        Dpa4Options.parse({"descriptor": {"precision": "float64"}})


@pytest.mark.slow
@needs_deepmd
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"descriptor": SIZES | {"use_env_seed": False, "n_blocks": 2}},
        {"short_range": {"bridging": [1.0, 1.8]}},
    ],
)
def test_the_pairs_that_lammps_lists_give_the_calculators_forces(changes):
    method = multiprocessing.get_start_method(allow_none=True)
    model, atoms = perturbed(TINY | changes).model, test_lammps.triclinic()
    assert multiprocessing.get_start_method(allow_none=True) == method
    atoms.calc = Calculator(model)
    found = test_lammps.through_pair_lists(model, model.family.reach(model).hops, atoms)
    np.testing.assert_allclose(found["force"], atoms.get_forces(), atol=1e-9)
    assert np.abs(found["force"]).max() > 1e-3
    assert np.isfinite(model.predict(["O"], [[0, 0, 0]])["force"]).all()


@pytest.mark.slow
@needs_deepmd
def test_real_lammps_runs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(test_lammps, "built", lambda *_: perturbed(TINY))
    # These random weights are stiff, and the integrator's own error falls with the square of the step.
    finer = test_lammps.RUN.replace("timestep 0.0001", "timestep 0.000025").replace("run 30", "run 120")
    monkeypatch.setattr(test_lammps, "RUN", finer)
    test_lammps.test_real_lammps_equals_the_calculator_and_conserves_energy("dpa4", 1, tmp_path)


@pytest.mark.slow
@needs_deepmd
def test_it_trains_resumes_and_loads(tmp_path):
    system = write_system(tmp_path / "data", FRAMES)
    keys = ["experiment=atoms", "model=dpa4", "model.rcut=3", f"data.train={system}", f"data.val={system}"]
    keys += [*QUIET, "training.steps=20", "model.descriptor.channels=4"]
    scores = train(tmp_path / "a", *keys)["val"]
    assert scores["rmse_f"] < scores["baseline/rmse_f"]
    train(tmp_path / "b", *keys, "training.stop_at_step=7")
    cli("resume", "b", "training.stop_at_step=null", cwd=tmp_path)
    assert_same_bits(tmp_path / "a", tmp_path / "b")
    labels = np.ravel([frame.arrays["force"] for frame in FRAMES])
    errors = predictions(runner.load(tmp_path / "a"), FRAMES, "force") - labels
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(scores["rmse_f"], rel=1e-5)
    with pytest.raises(InputError, match="chanels"):
        train(tmp_path / "c", *keys, "+model.descriptor.chanels=4")


@pytest.mark.slow
@needs_deepmd
def test_a_converted_input_with_two_tasks_trains(tmp_path):
    write_system(tmp_path / "data", FRAMES)
    config, _ = convert_deepmd(write_input(tmp_path, "a", two_tasks(), numb_steps=4))
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "two.yaml").write_text(f"# @package _global_\n{yaml.safe_dump(config)}")
    cli("--config-dir", str(tmp_path), "experiment=two", "run_dir=run", *QUIET, cwd=tmp_path)
    first, second = (runner.load(tmp_path / "run", branch=name).network.atomic_model for name in "ab")
    assert [each.fitting_net.case_embd.tolist() for each in (first, second)] == [[1, 0], [0, 1]]
    torch.testing.assert_close(list(first.parameters()), list(second.parameters()), atol=0, rtol=0)


def in_float64(model, **descriptor):
    precision = {"precision": "float64"}
    return model | {"descriptor": model["descriptor"] | precision | descriptor, "fitting_net": precision}


CHECKPOINTS = {
    "plain": in_float64(MODEL, n_blocks=2, sel=2),
    "old": in_float64(MODEL),
    "single": MODEL,
    "bridged": in_float64(MODEL) | {"bridging_method": "zbl", "bridging_r_inner": 1, "bridging_r_outer": 2},
    "charged": in_float64(MODEL, add_chg_spin_ebd=True, exclude_types=[[0, 1]])
    | {"pair_exclude_types": [[0, 1]]},
    "tasks": two_tasks(),
}


@pytest.mark.slow
@needs_deepmd
def test_its_checkpoints_give_the_errors_of_dp_test(tmp_path):
    states = [{"charge_spin": np.array([index - 1.0, index + 1])} for index in range(3)]
    frames = [frame._replace(arrays=frame.arrays | each) for frame, each in zip(FRAMES, states, strict=True)]
    system = write_system(tmp_path / "data", frames)
    for name, model in CHECKPOINTS.items():
        write_input(tmp_path, name, model, numb_steps=6, save_ckpt=name)
    dp(tmp_path, [f"--pt train {name}.json --skip-neighbor-stat" for name in CHECKPOINTS])
    # A checkpoint from before the descriptor had versions is computed by other formulas.
    content = torch.load(tmp_path / "old.pt", weights_only=True)
    del content["model"]["model.Default.atomic_model.descriptor.version_tensor"]
    torch.save(content, tmp_path / "old.pt")
    dp(tmp_path, [f"test -m {n}.pt -s data -d {n}{' --head b' * (n == 'tasks')}" for n in CHECKPOINTS])
    for name in CHECKPOINTS:
        keys = ["experiment=atoms", f"init_from={tmp_path}/{name}.pt", "init.architecture=true", *QUIET]
        keys += [
            "init.bias=keep",
            "training.precision=fp64",
            "training.steps=0",
            "data.charge_and_spin=false",
        ]
        keys += ["init.branch=b"] * (name == "tasks")
        train(tmp_path / name, *keys, f"data.train={system}", f"data.val={system}")
        model, ours = runner.load(tmp_path / name), summary(tmp_path / name)["val"]
        tolerance = 1e-4 if name in ("single", "tasks") else 1e-9
        assert model.wall is None
        for key, suffix, size in (("force", "f", 1), ("energy", "e", 8), ("virial", "v", 8)):
            theirs = detailed(tmp_path, name, f".{suffix}.out")
            found = predictions(model, frames, key)
            error = np.sqrt(np.mean((theirs - np.ravel([f.arrays[key] for f in frames])) ** 2)) / size
            np.testing.assert_allclose(found, theirs, atol=tolerance, rtol=0, err_msg=f"{name} {key}")
            if key != "virial":
                assert ours[f"rmse_{suffix}"] == pytest.approx(error, abs=tolerance)
