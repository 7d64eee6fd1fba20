"""What holds for every family of potentials, with any weights.

`springs` is a family from outside the package.
"""

import copy
import functools
import json

import ase
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import runner
from runner.config.recipes import built_in_targets
from runner.domains.atomistic import Atoms
from runner.domains.atomistic.export import for_lammps, pair_list
from runner.domains.atomistic.model.family import family_named_by
from runner.parallel.transfer import move
from runner.store.model_file import SavedModel
from tests.domains.atomistic.harness import (
    NAMES,
    POLYNOMIAL,
    SE_A,
    SPRINGS,
    TINY,
    TINY_DPA1,
    TINY_DPA3,
    TINY_MOMENTS,
    V2,
    build,
    measure,
    random_frame,
    write_system,
    xyz,
)
from tests.domains.atomistic.test_lammps import MODELS, through_pair_lists, triclinic
from tests.support.devices import KIND, never_waiting
from tests.support.marks import slow
from tests.support.runs import compose, weights

ZBL = {"short_range": {"zbl": True, "sw_rmin": 0.9, "sw_rmax": 1.7}}
POTENTIALS = {
    "moments": TINY_MOMENTS,
    "moments_spin": TINY_MOMENTS | {"max_degree": 2, "spin": {"use_spin": [True, False, True]}},
    "se_a": TINY,
    "dpa1": TINY_DPA1,
    "dpa1_v2": TINY_DPA1 | V2,
    "dpa1_centred": TINY_DPA1 | {"set_davg_zero": False, "exclude_types": [["O", "C"]]},
    "dpa3": TINY_DPA3,
    "dpa3_sequential": TINY_DPA3
    | POLYNOMIAL
    | {"sequential_update": True, "a_compress_use_split": False}
    | ZBL,
    "dpa3_averaged": TINY_DPA3 | {"update_style": "res_avg", "spin": {"use_spin": [True, False, True]}},
    "dpa3_plain": TINY_DPA3
    | {"update_style": "res_incr", "update_angle": False, "atom_exclude_types": ["C"]},
    **{name: MODELS[name] for name in ("mace", "own", "springs")},
    "zbl": TINY | ZBL,
    "spin": TINY | {"spin": {"use_spin": [True, False, True]}},
}
"""Every family, and the variants that take other paths through it."""
SMOOTH = ["moments", "se_a", "dpa1_v2", "zbl", "dpa3_sequential", "mace", "own", "springs"]
ROTATION = Rotation.from_rotvec([0.3, -1.1, 0.8]).as_matrix()


class Probe:
    """A model and one frame, which can be evaluated with changes."""

    def __init__(self, options, loss=None, **labels):
        frame = random_frame(1, spin=(7, 3), **labels)
        options = options | {"sel": "auto:2"} if "axis_neuron" in options else options
        self.built = build([frame, random_frame(2, spin=(7, 3), **labels)], loss, options)
        self.model = self.built.model
        self.given = {
            "symbols": np.array(NAMES)[frame.types],
            "coord": frame.arrays["coord"],
            "box": frame.arrays["box"],
        }
        if "spin" in options:
            self.given["spin"] = frame.arrays["spin"]
        self.outputs = self()

    def __call__(self, **changes):
        return self.model.predict(**self.given | changes)

    def per_atom(self, change):
        return {key: change(values) for key, values in self.given.items() if key != "box"}

    def rotated(self):
        return self(**{key: values @ ROTATION.T for key, values in self.given.items() if key != "symbols"})

    def slope(self, change, output="energy", step=1e-5):
        return (self(**change(step))[output] - self(**change(-step))[output]) / (2 * step)


def close(actual, expected, tolerance=1e-10):
    assert np.abs(expected).max() > 100 * tolerance
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@functools.cache
def probe_of(name):
    return Probe(POTENTIALS[name])


def with_slow_mace(names):
    """MACE takes seconds to build, and `built` has it in the default set."""
    return [slow(name) if name == "mace" else name for name in names]


@pytest.fixture(params=with_slow_mace(POTENTIALS))
def probe(request):
    return probe_of(request.param)


def test_rotation(probe):
    turned = probe.rotated()
    close(turned["energy"], probe.outputs["energy"])
    close(turned["force"], probe.outputs["force"] @ ROTATION.T)
    close(turned["virial"], ROTATION @ probe.outputs["virial"] @ ROTATION.T)


def test_translation_and_wrapping(probe):
    cells = np.random.default_rng(0).integers(-300, 300, (7, 3))
    moved = probe(coord=probe.given["coord"] + [0.3, -7.0, 2.2] + cells @ probe.given["box"])
    for name in ("energy", "force", "virial"):
        close(moved[name], probe.outputs[name], 1e-9)


def test_permutation(probe):
    order = np.random.default_rng(0).permutation(7)
    shuffled = probe(**probe.per_atom(lambda values: values[order]))
    close(shuffled["energy"], probe.outputs["energy"])
    close(shuffled["force"], probe.outputs["force"][order])


def test_supercell(probe):
    box, coord = probe.given["box"], probe.given["coord"]
    twice = probe.per_atom(lambda values: np.concatenate([values, values]))
    doubled = probe(
        **twice | {"coord": np.concatenate([coord, coord + box[1]]), "box": box * [[1], [2], [1]]}
    )
    close(doubled["energy"], 2 * probe.outputs["energy"])
    close(doubled["virial"], 2 * probe.outputs["virial"])
    close(doubled["force"], np.tile(probe.outputs["force"], (2, 1)))


def test_forces_are_slopes(probe):
    direction = np.random.default_rng(0).normal(size=(7, 3))
    for key, force in (("coord", "force"), ("spin", "force_mag")):
        if key in probe.given:
            slope = probe.slope(lambda step, key=key: {key: probe.given[key] + step * direction})
            close(-slope, np.sum(probe.outputs[force] * direction), 1e-6)


def test_virial_is_the_slope_under_strain(probe):
    strain = np.random.default_rng(0).normal(size=(3, 3))
    slope = probe.slope(
        lambda step: {k: probe.given[k] @ (np.eye(3) + step * strain).T for k in ("coord", "box")}
    )
    close(-slope, np.sum(probe.outputs["virial"] * strain), 1e-6)


def test_hessian_is_the_slope_of_the_forces(probe):
    direction = np.random.default_rng(0).normal(size=(7, 3))
    slope = probe.slope(lambda step: {"coord": probe.given["coord"] + step * direction}, "force", 1e-6)
    close(-slope.ravel(), probe(hessian=True)["hessian"] @ direction.ravel(), 1e-6)


def test_an_open_axis_equals_a_wide_gap(probe):
    wide = probe(box=probe.given["box"] * [[1], [9], [1]])
    slab = probe(box=probe.given["box"] * [[1], [0], [1]], pbc=[True, False, True])
    close(slab["force"], wide["force"])


def test_autocast_keeps_forces_in_full_precision(probe):
    model = copy.deepcopy(probe.model)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor is not model.fitting.bias:
            tensor.data = tensor.data.float()
    graph = probe.built.batch([random_frame(seed, spin=(7, 3)) for seed in (1, 2)]).graph
    exact = model(graph._replace(for_training=False))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(graph)
    assert (rounded["energy"].dtype, rounded["force"].dtype) == (torch.float64, torch.float32)
    assert (rounded["force"] - exact["force"]).norm() < 0.1 * exact["force"].norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in POTENTIALS if name not in ("mace", "own", "springs")])
def test_the_accelerator_agrees_and_never_waits(name):
    frames = [random_frame(seed, spin=(7, 3)) for seed in range(2)]
    table = {} if "_target_" in POTENTIALS[name] else {"tabulate": True}
    built = build(frames, model=POTENTIALS[name] | table, dtype=torch.float32)
    graph = built.batch(frames).graph
    expected = built.model(graph)["force"]
    model, graph = built.model.to(KIND), move(graph, torch.device(KIND))
    model(graph)  # Uploads the constants.
    with never_waiting():
        forces = model(graph)["force"]
        forces.square().sum().backward()
    torch.testing.assert_close(forces.cpu(), expected, rtol=1e-3, atol=1e-4)


FAMILIES = MODELS | {"dpa1": TINY_DPA1 | {"keep_all_neighbours": True}}
VACUUM = {"H": -13.6, "O": -2e3}
FRAMES = [random_frame(0), random_frame(1, 4, (False,) * 3), random_frame(2, 1), random_frame(3, 5)]


def test_every_built_in_family_is_listed():
    targets = {(SE_A | options)["_target_"] for options in FAMILIES.values()}
    # These two cannot be installed beside MACE, and have test files of their own.
    targets |= {"runner.domains.atomistic.SevenNet", "runner.domains.atomistic.Dpa4"}
    assert {target for target, options in built_in_targets() if family_named_by(options)} <= targets


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def built(family, tmp_path_factory):
    """With vacuum energies for two of the three types."""
    path = tmp_path_factory.mktemp("frames") / "a.xyz"
    lone = "".join(
        f"1\nenergy={e} config_type=IsolatedAtom\n{symbol} 0 0 0\n" for symbol, e in VACUUM.items()
    )
    path.write_text(lone + xyz([random_frame(seed) for seed in range(4)]))
    return build(Atoms(train=str(path)).train, model=FAMILIES[family])


def predict(model, atoms):
    return model.predict(list(atoms.symbols), atoms.positions, atoms.cell.array, atoms.pbc)


def test_isolated_atoms_have_their_energy_and_forces_stay_derivatives(built):
    for symbol, energy in VACUUM.items():
        assert built.model.predict([symbol], [[0, 0, 0]])["energy"] == pytest.approx(energy, abs=1e-12)
    coord, step = np.array([[0, 0, 0], [1.0, 0.2, 0], [0, 1.2, 0.3]]), np.diag([1e-5, 0, 0])
    at, ahead, behind = (built.model.predict(["O", "H", "C"], coord + k * step) for k in (0, 1, -1))
    assert at["force"][0, 0] == pytest.approx((behind["energy"] - ahead["energy"]).item() / 2e-5, abs=1e-6)


@pytest.mark.parametrize("probe", with_slow_mace(SMOOTH), indirect=True)
def test_energy_is_continuous_at_the_cut_off(probe):
    def energy(distance):
        return probe.model.predict(["O", "H", "C"], [[0, 0, 0], [-1.2, 0, 0], [distance, 0, 0]])["energy"]

    close(energy(probe.model.rules.rcut - 1e-7), energy(probe.model.rules.rcut + 1e-7), 1e-9)


def test_micro_batches_give_the_gradients_and_metrics_of_the_whole_batch(built):
    whole, parts = built.batch(FRAMES), [built.batch([frame]) for frame in FRAMES]
    expected = built.gradients(built.loss(whole))
    torch.testing.assert_close(built.gradients(built.loss(*parts)), expected, rtol=1e-9, atol=1e-9)
    assert built.scores(*parts) == pytest.approx(built.scores(whole), rel=1e-10)


def test_a_saved_model_predicts_the_same(built, tmp_path):
    recipe, path = json.loads(json.dumps(built.recipe)), tmp_path / "model.safetensors"
    SavedModel(recipe, "float64", built.model.state_dict()).write(path)
    np.testing.assert_equal(
        predict(runner.load(path, trust=True), triclinic()), predict(built.model, triclinic())
    )


def test_fine_tuning_on_denser_frames_starts_from_the_same_predictions(family, built):
    tuned = build([random_frame(9, 20)], model=FAMILIES[family], pretrained=built)
    ours, theirs = (predict(each.model, triclinic()) for each in (tuned, built))
    assert (ours.pop("extrapolation") <= theirs.pop("extrapolation")).all()
    torch.testing.assert_close(ours, theirs, atol=1e-10, rtol=0)


def test_lists_of_pairs_give_what_the_whole_frame_does(family, built, monkeypatch):
    monkeypatch.setitem(pair_list.PAIRS_AT_ONCE, "cpu", 100)
    scattered = ase.Atoms("OHCHO", [[0, 0, 0], [30, 0, 0], [31, 0, 0], [60, 0, 0], [0, 1, 0]])
    hops = for_lammps.count_hops(built.model)
    assert hops == (2 if family in ("dpa3", "mace", "own") else 1)
    for atoms in (triclinic(), scattered, scattered[[0, 1, 3]]):
        wanted = predict(built.model, atoms)
        for key, values in through_pair_lists(built.model, hops, atoms).items():
            np.testing.assert_allclose(values, wanted[key], atol=1e-11, err_msg=key)


def config(folder, model, *keys):
    """On systems of different size, so that a rank may hold no atom of a type, or no force label."""
    if not (data := folder.parent / "data").exists():
        for size, labels in {8: {}, 2: {}, 5: {"force": None}}.items():
            write_system(data / str(size), [random_frame(10 * size + i, size, **labels) for i in range(4)])
    files = ["data=atoms", f"data.train={data}", f"data.val={data}", "training.batch_size=4"]
    return compose(folder, "experiment=potential", *files, *keys) | {"model": SE_A | model}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moments", "se_a", "dpa1_v2", "dpa3", "mace", "springs"])
def test_the_promises_hold(name, tmp_path):
    model = FAMILIES[name] | ({"hidden_irreps": "2x0e"} if name == "mace" else {})  # It builds faster.
    runner.testing.check(config(tmp_path / "run", model, "sharding=zero3"), steps=4)


@pytest.mark.slow
def test_a_family_from_outside_the_package_is_sized_trained_and_fine_tuned(tmp_path):
    runner.run(config(tmp_path / "first", SPRINGS, "training.steps=2"))
    first = runner.load(tmp_path / "first", trust=True)
    assert 0.5 < first.options.rest_length < 2 and first.usual_neighbours > 1
    start = [f"init_from={tmp_path}/first", "init.bias=keep", "training.steps=0"]
    other = write_system(tmp_path / "other", [random_frame(0, 20)], ["O", "H", "S"])
    runner.run(config(tmp_path / "same", SPRINGS, *start, f"data.train={tmp_path}/data/2"))
    torch.testing.assert_close(weights(tmp_path / "same"), weights(tmp_path / "first"), atol=0, rtol=0)
    runner.run(config(tmp_path / "more", SPRINGS, *start, f"data.train={other}", "init.fresh=[stiffness]"))
    more = runner.load(tmp_path / "more", trust=True)
    assert (more.type_map, more.options.rest_length) == ([*NAMES, "S"], first.options.rest_length)
    with pytest.raises(runner.InputError, match="Unset fitting, spin and atom_exclude_types"):
        build(FRAMES, model=SPRINGS | {"atom_exclude_types": ["C"]})
    with pytest.raises(runner.InputError, match="none of DeePMD's models"):
        runner.run(config(tmp_path / "refused", TINY, *start))


@pytest.mark.slow
def test_the_architecture_of_a_pretrained_model_replaces_any_other_family(tmp_path):
    runner.run(config(tmp_path / "first", TINY, "training.steps=1"))
    start = [f"init_from={tmp_path}/first", "init.bias=keep", "training.steps=0"]
    with pytest.raises(runner.InputError, match="another kind of model"):
        runner.run(config(tmp_path / "refused", SPRINGS, *start))
    runner.run(config(tmp_path / "same", SPRINGS, *start, "init.architecture=true"))
    torch.testing.assert_close(weights(tmp_path / "same"), weights(tmp_path / "first"), atol=0, rtol=0)


@pytest.mark.slow
def test_the_architecture_of_a_pretrained_mace_replaces_the_given_one():
    first = build(FRAMES, model=MODELS["mace"])
    given = SE_A | MODELS["mace"] | {"hidden_irreps": "7x0e", "rcut": 2.0}
    task = build(FRAMES).task
    assert task.prepare(task.continue_from(given, first.recipe, True), measure) == first.recipe


@pytest.mark.parametrize(
    ("model", "message"), [(TINY, "none of DeePMD's"), (SPRINGS, "another kind of model")]
)
def test_the_architecture_of_a_wrapped_network_is_refused(model, message):
    task = build(FRAMES).task
    wrapped = {"_target_": "runner.domains.atomistic.Potential", "network": MODELS["mace"], "type_map": NAMES}
    with pytest.raises(runner.InputError, match=message):
        task.prepare(task.continue_from(SE_A | model, wrapped, True), measure)
