"""Starting from saved weights: types by name, `sel`, the output bias; the test split and export."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import runner
from runner.base.errors import InputError
from runner.domains.atomistic.data.frames import StoredFrame
from tests.domains.atomistic.harness import (
    NAMES,
    TINY,
    TINY_DPA1,
    V2,
    build,
    from_recipe,
    random_frame,
    write_system,
)
from tests.support.runs import cli, environment, train

SMALL = ["experiment=potential", "data=atoms", "training.precision=fp64"]
SIZES = ["model.rcut=3.5", "model.neuron=[4,8]", "model.fitting.neuron=[5,5]", "model.type_one_side=false"]
MODELS = {"se_a": ["model=se_a"], "dpa1": ["model=dpa1_v2", "model.attn=4", "model.attn_layer=1"]}


def frames_of(size):
    first, second = (random_frame(10 * size + index, size) for index in range(2))
    return [first, StoredFrame(first.types, second.periodic, second.arrays)]


def write_data(folder, names=NAMES, sizes=(7, 5, 6)):
    for size in sizes:
        write_system(folder / str(size), frames_of(size), names)
    return [f"data.train={folder}", f"data.val={folder}"]


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    root = tmp_path_factory.mktemp("origins")
    data = write_data(root / "data")
    for name, keys in MODELS.items():
        train(root / name, *SMALL, *SIZES, *keys, *data, "model.exclude_types=[[0,2]]", "training.steps=3")
    return root


def tuned(folder, origin, *keys):
    train(folder / "run", *SMALL, f"init_from={origin}", "init.architecture=true", "training.steps=0", *keys)
    return runner.load(folder / "run")


def predict(model, frame=None, names=NAMES):
    frame = frame or random_frame(70)
    return model.predict([names[t] for t in frame.types], frame.arrays["coord"], frame.arrays["box"])


def errors(model, names=NAMES, sizes=(7, 5, 6)):
    """The (frames, types) counts and the (frames,) energy errors on the data of `write_data`."""
    frames = [frame for size in sizes for frame in frames_of(size)]
    missed = [frame.arrays["energy"] - predict(model, frame, names)["energy"] for frame in frames]
    return np.stack([np.bincount(frame.types) for frame in frames]), np.concatenate(missed)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_another_order_a_new_type_and_denser_data_change_no_prediction(origins, name, tmp_path):
    data = write_data(tmp_path / "data", ["S", "H", "C"], sizes=[20])
    model = tuned(tmp_path, origins / name, *data, "model.type_map=[C,S,O,H]", "init.bias=keep")
    torch.testing.assert_close(predict(model), predict(runner.load(origins / name)), atol=1e-12, rtol=0)
    assert model.fitting.observed.tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("name", MODELS)
def test_a_new_type_leaves_the_old_biases_alone(origins, name, tmp_path):
    names = ["S", "H", "C"]
    model = tuned(tmp_path, origins / name, *write_data(tmp_path / "data", names))
    origin = runner.load(origins / name)
    assert model.type_map == [*NAMES, "S"]
    assert torch.equal(model.fitting.bias[:3], origin.fitting.bias)
    assert torch.equal(model.descriptor.environment.std[:3], origin.descriptor.environment.std)
    counts, missed = errors(model, names)
    assert counts[:, 0] @ missed == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("keys", [[], ["init.bias=keep", "training.final_bias=change"]])
def test_a_changed_bias_leaves_nothing_that_counts_explain(origins, keys, tmp_path):
    model = tuned(tmp_path, origins / "dpa1", *write_data(tmp_path / "data"), *keys)
    counts, missed = errors(model)
    np.testing.assert_allclose(counts.T @ missed, 0, atol=1e-9)
    assert np.abs(counts.T @ errors(runner.load(origins / "dpa1"))[1]).min() > 0.1


@pytest.mark.parametrize("key", ["init.bias=set", "init.fresh=[fitting.nets]"])
def test_a_set_bias_fits_the_labels(origins, key, tmp_path):
    model = tuned(tmp_path, origins / "se_a", *write_data(tmp_path / "data", sizes=[6]), key)
    mean = np.mean([random_frame(60 + i, 6).arrays["energy"] for i in range(2)])
    np.testing.assert_allclose(model.fitting.bias, mean / 6)


def test_an_unseen_type_is_refused(tmp_path):
    keys = [*SIZES, *write_data(tmp_path / "data"), "model.type_map=[O,H,C,N]", "model.sel=30"]
    train(tmp_path / "run", *SMALL, *keys, "training.steps=0")
    with pytest.raises(InputError, match="not trained on N,"):
        predict(runner.load(tmp_path / "run"), names=["O", "N", "C"])


@pytest.mark.parametrize("key", ["model.sel=50", "model.rcut=3.4", "model.exclude_types=[]"])
def test_options_that_would_change_the_predictions_are_refused(origins, key, tmp_path):
    keys = [*SMALL, *SIZES, *write_data(tmp_path / "data"), "model.exclude_types=[[O,C]]", key]
    with pytest.raises(InputError, match=rf"{key.partition('=')[0]}=.*init\.architecture=true"):
        train(tmp_path / "run", *keys, f"init_from={origins}/se_a")


@pytest.mark.slow
def test_a_short_range_energy_can_be_added_and_exchanged(origins, tmp_path):
    data = [*write_data(tmp_path / "data"), "init.bias=keep"]
    np.savetxt(tmp_path / "table", np.column_stack([np.linspace(0, 3, 4), np.full((4, 6), 7.0)]))
    table, zbl = f"model.short_range.table={tmp_path}/table", "model.short_range.zbl=true"
    origin, blend = origins / "se_a", [zbl, "model.short_range.sw_rmax=1.0"]
    # ZBL's energy of two hydrogen atoms 0.3 Å apart.
    for step, (keys, expected) in enumerate([(blend, 16.54), ([table], 7.0), ([], 7.0), (blend, 16.54)]):
        model = tuned(tmp_path / str(step), origin, *data, *keys)
        energy = model.predict(["H", "H"], [[0, 0, 0], [0.3, 0, 0]])["energy"].item()
        assert energy - 2 * model.fitting.bias[1].item() == pytest.approx(expected, abs=0.01)
        origin = tmp_path / str(step) / "run"


def test_types_without_names_are_not_guessed_from_the_pretrained_model(origins, tmp_path):
    data = write_data(tmp_path / "data", names=None)
    with pytest.raises(InputError, match=r"no type_map.raw.*model.type_map=\[O,H,C\]"):
        tuned(tmp_path / "guessed", origins / "se_a", *data)
    assert tuned(tmp_path / "given", origins / "se_a", *data, "model.type_map=[O,H,C]").type_map == NAMES


def test_given_options_are_honoured_or_named(origins, tmp_path):
    keys = [
        "model.rcut=3.4",
        "model.sel=auto:2",
        "model.fitting.resnet_dt=false",
        "model.data_stat_protect=0.5",
    ]
    keys += ["model.atom_exclude_types=[C]", "+model.preset_out_bias.H=-3", "init.bias=keep"]
    model = tuned(tmp_path, origins / "dpa1", *write_data(tmp_path / "data"), *keys)
    assert (model.options.data_stat_protect, model.options.atom_exclude_types) == (0.5, ["C"])
    assert model.fitting.bias[1] == -3
    (line,) = [
        line for line in (tmp_path / "run/run.log").read_text().splitlines() if "saved model's" in line
    ]
    for part in (
        "atomistic.Dpa1 (not runner.domains.atomistic.SeA)",
        "model.rcut=3.5 (not 3.4)",
        "(not auto:2)",
        "model.fitting.resnet_dt=True",
    ):
        assert part in line
    assert "data_stat_protect" not in line


def test_a_default_fparam_can_be_added(tmp_path):
    write_system(tmp_path / "with", [random_frame(seed, fparam=1) for seed in range(2)])
    data = [f"data.train={tmp_path}/with", f"data.val={tmp_path}/with"]
    train(tmp_path / "origin", *SMALL, *SIZES, *data, "training.steps=0")
    keys = [*write_data(tmp_path / "data"), "model.fitting.default_fparam=[0.5]"]
    assert tuned(tmp_path, tmp_path / "origin", *keys).options.fitting.default_fparam == [0.5]


@pytest.mark.parametrize("options", [TINY, TINY_DPA1 | V2], ids=["se_a", "dpa1_v2"])
def test_the_energy_is_continuous_beyond_sel(options):
    built = build([random_frame(0)], model=options)
    model = from_recipe(built.recipe | {"sel": 1, "keep_all_neighbours": True})
    model.load_state_dict(built.model.state_dict())

    def energy(distance):
        coord = [[0, 0, 0], [-1, 0, 0], [-1, 2.4, 0], [-1, 0, 2.6], [distance, 0, 0]]
        return model.predict(["O", "H", "H", "H", "H"], coord)["energy"]

    assert energy(3.5 - 1e-7) == pytest.approx(energy(3.5 + 1e-7), abs=1e-12)
    assert energy(2.5) != pytest.approx(energy(3.5), abs=1e-6)


def test_the_test_split_is_scored_like_validation(tmp_path):
    keys = [*write_data(tmp_path / "data"), f"data.test={tmp_path}/data", "training.steps=1"]
    result = train(tmp_path / "files", *SMALL, *SIZES, *keys)
    assert result["test"] == result["val"]
    sizes = [f"data.num_{split}=2" for split in ("train", "val", "test")]
    result = train(tmp_path / "emt", "experiment=potential", "data.cells=1", *sizes, "training.steps=0")
    assert 0 < result["test"]["baseline/rmse_f"] != result["val"]["baseline/rmse_f"]


@pytest.mark.slow
def test_an_export_predicts_without_its_run_and_data(tmp_path):
    train(
        tmp_path / "run", *SMALL, *SIZES, *MODELS["dpa1"], *write_data(tmp_path / "data"), "training.steps=3"
    )
    atoms = (["O", "H", "C"], [[0, 0, 0], [1, 0, 0], [0, 1.4, 0]])
    expected = {
        name: values.tolist() for name, values in runner.load(tmp_path / "run").predict(*atoms).items()
    }
    cli("export", "run", "output=model.safetensors", cwd=tmp_path)
    refused = cli("export", "run", "format=program", cwd=tmp_path, status=2)
    assert "runner.load" in refused.stderr
    assert "Traceback" not in refused.stderr
    for folder in ("run", "data"):
        shutil.rmtree(tmp_path / folder)
    script = (
        f"import json, runner; outputs = runner.load('model.safetensors').predict(*{atoms});"
        "print(json.dumps({name: values.tolist() for name, values in outputs.items()}))"
    )
    assert (
        json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment()))
        == expected
    )
