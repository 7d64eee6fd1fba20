"""A model knows its fields by name, and its time step. It takes inputs that vary in time at each step."""

import json
import re

import h5py
import numpy as np
import pytest
import torch

import runner
from runner.base.errors import InputError
from runner.cli import overrides
from runner.config.recipes import build
from runner.domains.pde import Fields, RelativeL2, Trajectories
from tests.domains.pde.test_data import write_hdf5
from tests.domains.pde.test_layouts import LINE, SMALL, everything
from tests.support import runs
from tests.support.folders import ROOT

RANDOM = np.random.default_rng(0)
FIELDS = {"density": 1 + RANDOM.random((4, 5, 6)), "pressure": 1e3 + 100 * RANDOM.random((4, 5, 6))}
FIELDS |= {"heat": FIELDS["density"]}
INFLOW = RANDOM.random((4, 5))
EXACT = [*SMALL, "data=trajectories", "training.precision=fp64"]


def the_well(path, names=("density", "pressure"), step=0.01, inflow=None, frames=5):
    groups = {"t0_fields": {name: FIELDS[name][:, :frames] for name in names}}
    with h5py.File(path, "w") as file:
        file.create_group("dimensions").attrs["spatial_dims"] = ["x"]
        file["dimensions/time"] = 3 + step * np.arange(5)
        for group, arrays in (groups | ({} if inflow is None else {"scalars": {"inflow": inflow}})).items():
            file.create_group(group).attrs["field_names"] = list(arrays)
            for name, values in arrays.items():
                file[group].create_dataset(name, data=values).attrs.update(
                    sample_varying=True, time_varying=True
                )
    return str(path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("matching")
    the_well(folder / "swapped.h5", ("pressure", "density"))
    the_well(folder / "other.h5", ("heat", "pressure"))
    the_well(folder / "coarse.h5", step=0.1)
    path = the_well(folder / "first.h5")
    runs.train(folder / "run", *EXACT, f"data.train={path}", f"data.val={path}")
    return folder


def evaluate(folder, *arguments):
    output = runs.cli("evaluate", *arguments, cwd=folder).stdout
    return json.loads(output[output.index("{") :])


@pytest.mark.parametrize("model", ["run", "run/model.safetensors"])
def test_fields_are_matched_by_name(folder, model):
    expected = runs.summary(folder / "run")["val"]
    found = evaluate(folder, model, "data.val=swapped.h5")
    assert {key: found[key] for key in expected if "/" in key} == pytest.approx(
        {key: value for key, value in expected.items() if "/" in key}
    )
    refusal = runs.cli("evaluate", model, "data.val=other.h5", cwd=folder, status=2).stderr
    assert "has the fields heat, pressure" in refusal and "data.rename={heat:density}" in refusal


def test_a_field_of_another_name_can_be_renamed(folder):
    found = evaluate(folder, "run/model.safetensors", "data.val=other.h5", "data.rename={heat:density}")
    assert found["rollout/rmse/density"] == pytest.approx(
        runs.summary(folder / "run")["val"]["rollout/rmse/density"]
    )
    with pytest.raises(InputError, match=r"data\.rename\.haet"):
        Trajectories(train=str(folder / "other.h5"), rename={"haet": "density"})


def test_predictions_have_the_models_order_and_the_files_times(folder):
    runs.cli("predict", "run", "data.val=swapped.h5", "steps=6", cwd=folder)
    model, start = runner.load(folder / "run"), np.stack([FIELDS["density"], FIELDS["pressure"]], -1)
    assert (model.output_names, model.time_step) == (["density", "pressure"], 0.01)
    with h5py.File(folder / "run/predictions/predictions.h5") as file:
        np.testing.assert_allclose(file["prediction"][:, 0], model(torch.tensor(start[:, 0])).detach())
        np.testing.assert_array_equal(file["y"], start[:, 1:])
        np.testing.assert_allclose(file["time"][0], 3 + 0.01 * np.arange(1, 7))


def test_files_in_another_order_give_the_same_samples(folder):
    data = Trajectories(train=[str(folder / "first.h5"), str(folder / "swapped.h5")], num_val=4)
    np.testing.assert_array_equal(everything(data.val)[..., 1], FIELDS["pressure"])


def test_fine_tuning_keeps_the_pretrained_order(folder, tmp_path):
    for name in ("first", "swapped"):
        runs.train(tmp_path / name, *EXACT, f"data.train={folder}/{name}.h5", f"init_from={folder}/run")
    runs.assert_same_result(tmp_path / "swapped", tmp_path / "first", 1e-10)


def test_another_time_step_is_refused(folder):
    refusal = runs.cli("evaluate", "run/model.safetensors", "data.val=coarse.h5", cwd=folder, status=2).stderr
    assert "has a time step of 0.1, but the model has 0.01" in refusal
    both = [str(folder / "first.h5"), str(folder / "coarse.h5")]
    with pytest.raises(InputError, match=r"coarse\.h5 has a time step of 0\.1, but .*first\.h5 has 0\.01"):
        Trajectories(train=both)
    assert len(Trajectories(train=both, time_tolerance=None).val) == 1


def test_uneven_times_are_refused_but_rounded_ones_are_not(tmp_path):
    def read(times, **keys):
        write_hdf5(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.h5", tensor=LINE[..., 0], t=times)
        data = Trajectories(train=str(path), **keys)
        return everything(data.train), data.train.form.time_step

    with pytest.raises(InputError, match="the time 3 is followed by 5"):
        read([0, 1, 2, 3, 5, 6, 7])
    assert read([0, 1.5, 2, 3.5, 4, 5.5, 6], time_subsample=2)[1] == 2
    assert read(np.float32(1e4 + 0.01 * np.arange(7)))[1] == pytest.approx(0.01, rel=0.02)
    with pytest.raises(InputError, match="frames of sample 1 are 2 apart"):
        read(np.outer(np.arange(1, 11), np.arange(7)))


def test_an_input_that_varies_in_time_reaches_each_step(tmp_path):
    path = the_well(tmp_path / "a.h5", ["density"], inflow=INFLOW)
    scores = runs.train(
        tmp_path / "run", *EXACT, f"data.train={path}", "data.history=2", "data.rollout_steps=2"
    )["val"]
    model, frames = (
        runner.load(tmp_path / "run"),
        list(torch.tensor(FIELDS["density"][:, :2, :, None]).unbind(1)),
    )
    for step in range(3):
        inflow = torch.tensor(INFLOW[:, None, step : step + 3]).expand(-1, 6, -1)
        frames.append(model(torch.cat([*frames[-2:], inflow], -1)).detach())
    rolled = torch.stack(frames[2:], 1).numpy()
    assert scores["rollout/rmse"] == pytest.approx(
        np.sqrt(np.square(rolled[3, ..., 0] - FIELDS["density"][3, 2:]).mean())
    )
    the_well(tmp_path / "start.h5", ["density"], inflow=INFLOW, frames=2)
    runs.cli("predict", "run", "data.val=start.h5", cwd=tmp_path)
    with h5py.File(tmp_path / "run/predictions/predictions.h5") as file:
        np.testing.assert_allclose(file["prediction"], rolled)
    refusal = runs.cli("predict", "run", "data.val=start.h5", "steps=4", cwd=tmp_path, status=2).stderr
    assert "needs inflow at each step, and the file has that for 3 steps" in refusal


def test_a_field_with_an_axis_for_each_frame_is_an_input_that_varies(tmp_path):
    np.savez(tmp_path / "a.npz", tensor=(values := RANDOM.random((3, 12, 5))), heating=2 * values)
    val = Trajectories(train=str(tmp_path / "a.npz"), input_key="heating").val
    np.testing.assert_array_equal(everything(val, "forcing")[..., 0], 2 * values[:1])


@pytest.mark.parametrize(
    ("ours", "theirs", "values"),
    [("T [K]", "Temp (K)", INFLOW), ("U", "V", np.dstack([INFLOW] * 2)), ("psi", "phi", 1j * INFLOW)],
)
def test_the_advised_renaming_works_when_typed(tmp_path, ours, theirs, values):
    def data(name, **keys):
        np.savez(tmp_path / f"{name}.npz", x=INFLOW, **{name: values})
        return Fields(train=str(tmp_path / f"{name}.npz"), target_key=name, axes="nxc"[: values.ndim], **keys)

    def mix(second):
        return first.task(RelativeL2(), {"a": first, "b": second})

    first = data(ours)
    with pytest.raises(InputError) as refusal:
        mix(data(theirs))
    keys = overrides.parse(re.findall(r"give '(.+)'", str(refusal.value)))
    mix(renamed := data(theirs, rename=keys["data.sources.b.rename"]))
    assert renamed.train.form.output_names == first.train.form.output_names


def test_placeholders_match_in_any_case_but_not_another_of_their_channels(tmp_path):
    def data(key):
        return Fields(train=str(tmp_path / "a.npz"), input_key="x", target_key=key, grid_axes=1)

    np.savez(tmp_path / "a.npz", x=INFLOW, Y=INFLOW, y=np.dstack([INFLOW] * 2))
    data("Y").task(RelativeL2(), {"a": data("Y"), "b": data("y:1")})
    with pytest.raises(InputError, match="has the fields y_1"):
        data("y:0").task(RelativeL2(), {"a": data("y:0"), "b": data("y:1")})


def test_a_renaming_changes_only_the_fingerprints_of_the_files_that_it_applies_to(folder):
    paths = {"train": str(folder / "first.h5"), "val": str(folder / "other.h5")}
    renamed, plain = (
        Trajectories(**paths, rename={"heat": "density"}),
        Trajectories(**paths, refuse_ambiguous=False),
    )
    assert renamed.train.fingerprint() == plain.train.fingerprint()
    assert renamed.val.fingerprint() != plain.val.fingerprint()


def test_a_renamed_vector_still_turns(tmp_path):
    write_hdf5(tmp_path / "a.h5", **FIELDS, Vx=FIELDS["heat"])
    assert Trajectories(train=str(tmp_path / "a.h5"), rename={"Vx": "u"}).train.form.vectors == [["u"]]


def test_the_sources_of_a_mix_may_skip_frames_to_reach_one_step(folder, tmp_path):
    fine = Trajectories(train=the_well(tmp_path / "a.h5", step=0.005), time_subsample=2)
    fine.task(RelativeL2(), {"a": fine, "b": Trajectories(train=str(folder / "first.h5"))})
    with pytest.raises(InputError, match=r"time step of 0\.1,"):
        fine.task(RelativeL2(), {"a": fine, "b": Trajectories(train=str(folder / "coarse.h5"))})


def test_a_solution_that_ends_before_the_history_is_refused(tmp_path):
    path = the_well(tmp_path / "a.h5", ["density"], inflow=INFLOW, frames=1)
    data = Trajectories(train=None, val=path, history=2, purpose="predicting")
    with pytest.raises(InputError, match="starts from 2 frames, and the solution has values in 1"):
        data.task(RelativeL2(), {"": data})._input_and_target(*data.val.read([0]))


def test_each_sample_has_its_own_times_unless_a_stored_run_began_otherwise(tmp_path):
    np.savez(tmp_path / "a.npz", x=INFLOW[:, :1], y=FIELDS["density"], t=INFLOW)
    keys = {"train": str(tmp_path / "a.npz"), "axes": "ntx", "input_key": [], "parameter_key": "x"}
    new, stored = Fields(**keys).val, Fields(**keys, own_times=False).val
    np.testing.assert_array_equal([everything(new, "time"), everything(stored, "time")], INFLOW[[3, 0]])
    assert new.fingerprint() != stored.fingerprint()


def test_an_earlier_model_file_reads_the_points_and_no_scalars_that_vary():
    stored = ROOT / "tests/store/runs/1"
    meshes, well = (runner.load(stored / f"files_{name}.safetensors") for name in ("meshes", "well"))
    data = build(meshes.usage()["data"] | {"train": None, "val": str(stored / "shells"), "target_key": "p"})
    assert data.val.form.location == "points"
    keys = {"train": None, "val": str(stored / "well.hdf5"), "time_tolerance": None}
    data = build(well.usage()["data"] | keys)
    assert not data.val.form.forcing_channels
