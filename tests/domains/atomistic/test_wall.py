"""The repulsive wall below the training data."""

from pathlib import Path

import numpy as np
import pytest
import torch
from ase.data import atomic_numbers, covalent_radii
from torch import nn

import runner
from runner.base.errors import InputError
from runner.domains import atomistic
from runner.domains.atomistic.data.frames import StoredFrame
from runner.domains.atomistic.export import for_deepmd
from runner.domains.atomistic.model import compiled
from runner.experiment.reproduction import added_tensors, changed_results
from runner.store.stored_run import StoredRun
from tests.domains.atomistic.harness import (
    NAMES,
    SPRINGS,
    TINY,
    TINY_DPA1,
    TINY_DPA3,
    TINY_RUN,
    build,
    random_frame,
    source_of,
    write_system,
    xyz,
)
from tests.support.runs import compose, train

OFF = {"short_range": {"zbl": False}}
FRAMES = [random_frame(seed) for seed in range(3)]
CLOSE = ["O", "H", "C", "O"], np.array([[0, 0, 0], [0.6, 0, 0], [0, 0.7, 0.2], [0.1, -0.5, 0.7]])


class Pairwise(nn.Module):
    """A custom network that lets the config reach the wall."""

    rcut = 3.5

    def __init__(self, short_range=None):
        super().__init__()
        self.strength = nn.Parameter(torch.ones(()))

    def forward(self, graph):
        by_pair = self.strength * (self.rcut - graph.vectors.norm(dim=1)) ** 2 / 100
        return by_pair.new_zeros(graph.types.shape).index_add(0, graph.centre, by_pair)


CUSTOM = {"_target_": f"{__name__}.Pairwise"}
MODELS = {"se_a": TINY, "dpa1": TINY_DPA1, "dpa3": TINY_DPA3}
MODELS |= {"springs": SPRINGS, "custom": CUSTOM}


def dimer(first, second, distance):
    arrays = {
        "coord": np.array([[0, 0, 0], [distance, 0, 0]]),
        "energy": np.ones(1),
        "force": np.zeros((2, 3)),
    }
    return StoredFrame(np.array([first, second]), (False,) * 3, arrays | {"box": np.eye(3)})


def expected_wall(model, symbols, coord):
    """The formula of the manual, pair by pair."""
    total = 0
    for i, j in zip(*np.triu_indices(len(symbols), 1), strict=True):
        r = np.linalg.norm(coord[i] - coord[j])
        r0 = model.wall.radii[model.type_map.index(symbols[i]), model.type_map.index(symbols[j])].item()
        one, other = atomic_numbers[symbols[i]], atomic_numbers[symbols[j]]
        x = r * (one**0.23 + other**0.23) / 0.4685
        phi = np.exp(-x * np.array([3.1998, 0.94229, 0.4029, 0.20162])) @ [0.18175, 0.50986, 0.28022, 0.02817]
        u = np.clip((r / r0 - 0.7) / 0.3, 0, 1) if r0 else 1
        total += 14.399645478 * one * other / r * phi * (1 - 10 * u**3 + 15 * u**4 - 6 * u**5)
    return total


def cap(first, second, factor=0.8):
    return factor * (covalent_radii[atomic_numbers[first]] + covalent_radii[atomic_numbers[second]])


@pytest.mark.parametrize("name", MODELS)
def test_every_family_adds_the_wall_and_trains_as_without_it(name):
    walled, plain = build(FRAMES, model=MODELS[name]), build(FRAMES, model=MODELS[name] | OFF)
    assert plain.model.wall is None
    gradients = [each.gradients(each.loss(each.batch(FRAMES))) for each in (walled, plain)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)

    def added(coord, key):
        return walled.model.predict(CLOSE[0], coord)[key] - plain.model.predict(CLOSE[0], coord)[key]

    assert added(CLOSE[1], "energy") == pytest.approx(expected_wall(walled.model, *CLOSE), rel=1e-10)
    assert added(CLOSE[1], "energy") > 50
    move = 1e-6 * np.random.default_rng(0).normal(size=(4, 3))
    change = added(CLOSE[1] + move, "energy") - added(CLOSE[1] - move, "energy")
    assert -2 * (added(CLOSE[1], "force") * move).sum() == pytest.approx(change.item(), rel=1e-6)


def test_the_hessian_includes_the_wall():
    model, move = build(FRAMES).model, 1e-6 * np.random.default_rng(0).normal(size=(4, 3))
    ahead, behind = (model.predict(CLOSE[0], CLOSE[1] + sign * move)["force"].ravel() for sign in (1, -1))
    hessian = model.predict(*CLOSE, hessian=True)["hessian"]
    np.testing.assert_allclose(2 * hessian @ move.ravel(), behind - ahead, rtol=1e-5)


@pytest.mark.slow
def test_a_traced_pass_has_the_wall_of_the_eager_one():
    built = build(FRAMES, model=TINY | {"keep_all_neighbours": True})
    graph = built.batch([dimer(0, 1, 0.5), FRAMES[0]]).graph.expand(built.model.unit)
    evaluate = torch.compile(compiled._evaluate, backend="aot_eager", fullgraph=True)
    traced = evaluate(built.model, graph._replace(closest=None), True)
    assert traced[0].max() > 10
    torch.testing.assert_close(traced, compiled._evaluate(built.model, graph, True))


def test_an_exported_program_has_the_wall():
    built = build(FRAMES, model=CUSTOM)
    far, near = (built.batch([dimer(0, 1, r)], training=False).graph for r in (2.0, 0.5))
    program = torch.export.export(*built.model.as_program(far)).module()
    energies = program(*built.model.as_program(near)[1])
    torch.testing.assert_close(energies, built.model(near)["atom_ener"][:, 0])
    assert energies.sum() > 20


def test_a_radius_is_the_shortest_training_distance_up_to_the_cap():
    frames = [dimer(0, 1, 0.7), dimer(0, 1, 0.9), dimer(1, 1, 1.4), dimer(2, 2, 3.0)]
    radii = build(frames, val=[dimer(0, 1, 0.5)]).model.wall.radii.numpy()
    expected = np.array([[cap(first, second) for second in NAMES] for first in NAMES])
    expected[0, 1] = expected[1, 0] = 0.7
    np.testing.assert_allclose(radii, expected, atol=2e-4)
    assert radii[0, 1] < 0.7
    caesium = build(source_of([dimer(0, 0, 3.6)], ["Cs"]), model=CUSTOM).model
    assert caesium.wall.radii <= 3.5 < cap("Cs", "Cs", 0.75)


def test_excluded_pairs_and_companions_have_no_wall():
    options = TINY | {"pair_exclude_types": [["O", "H"]], "atom_exclude_types": ["C"]}
    assert build(FRAMES, model=options).model.wall.radii.nonzero().tolist() == [[0, 0], [1, 1]]
    frames = [random_frame(seed, spin=(7, 3), force_mag=(7, 3)) for seed in range(2)]
    walled, plain = (build(frames, atomistic.EnerSpinLoss(), TINY | extra).model for extra in ({}, OFF))
    spin = np.eye(4, 3)
    ours, theirs = (model.predict(*CLOSE, spin=spin) for model in (walled, plain))
    assert ours["energy"] - theirs["energy"] == pytest.approx(expected_wall(walled, *CLOSE), rel=1e-10)
    np.testing.assert_allclose(ours["force_mag"], theirs["force_mag"], atol=1e-12)


def test_where_no_wall_can_be_only_a_request_is_refused():
    beads = source_of(FRAMES, ["O", "H", "bead"])
    dipoles = [random_frame(0, dipole=3)]
    for data, loss, reason in (
        (beads, None, "'bead' is no element"),
        (dipoles, atomistic.TensorLoss(), "dipole"),
    ):
        assert build(data, loss).model.wall is None
        with pytest.raises(InputError, match=f"model.short_range.zbl=True: .*{reason}.*Give false"):
            build(data, loss, TINY | {"short_range": {"zbl": True}})


def test_zbl_alone_leaves_bonds_to_the_network_and_a_switch_chooses_the_blend():
    bonds = [dimer(0, 1, r) for r in (0.86, 0.97, 1.15)]
    plain, wall, blend = (
        build(bonds, model=TINY | {"short_range": section})
        for section in ({"zbl": False}, {"zbl": True}, {"zbl": True, "sw_rmax": 1.0})
    )
    assert wall.loss(wall.batch(bonds)) == plain.loss(plain.batch(bonds)) != blend.loss(blend.batch(bonds))
    assert blend.model.wall is wall.model.short_range is None


def test_fine_tuning_covers_both_data_sets_with_types_matched_by_name():
    old = build(source_of([dimer(0, 1, 0.6), dimer(0, 0, 1.0)], ["O", "H"]))
    data = source_of([dimer(0, 1, 0.7), dimer(0, 0, 0.9), dimer(2, 1, 0.8)])
    new = build(data, model=TINY | {"type_map": ["C", "H", "O"]}, pretrained=old).model
    np.testing.assert_allclose(new.wall.radii[2], [cap("O", "C"), 0.6, 0.9], atol=2e-4)
    np.testing.assert_allclose(
        new.training_range.shortest, [[3.5, 0.8, 3.5], [0.8, 3.5, 0.6], [3.5, 0.6, 0.9]]
    )
    without = build(source_of([dimer(0, 1, 0.6), dimer(0, 0, 1.0)], ["O", "H"]), model=TINY | OFF)
    added = build(data, model=TINY | {"type_map": ["C", "H", "O"]}, pretrained=without).model
    assert torch.equal(added.wall.radii, new.wall.radii)


def test_a_type_that_is_no_longer_excluded_gets_its_wall():
    old = build(FRAMES, model=TINY_DPA1 | {"atom_exclude_types": ["C"]})
    new, fresh = (build(FRAMES, model=TINY_DPA1, pretrained=each).model for each in (old, None))
    assert fresh.wall.radii.all() and torch.equal(new.wall.radii, fresh.wall.radii)


def test_a_model_with_unknown_data_keeps_its_short_bonds_through_every_fine_tuning():
    names, far = ["N", "Cr"], [dimer(0, 1, 2.0)]
    built = first = build(source_of(far, names), model=CUSTOM | OFF)
    first.model.training_range = None
    for _ in range(2):
        built = build(source_of(far, names), model=CUSTOM, pretrained=built)
        for name, bond in (("N", 1.09), ("Cr", 1.68)):
            atoms = [name] * 2, [[0, 0, 0], [bond, 0, 0]]
            assert built.model.predict(*atoms)["energy"] == first.model.predict(*atoms)["energy"]
    assert built.model.predict(["N", "N"], [[0, 0, 0], [0.5, 0, 0]])["energy"] > 50


def test_the_export_to_deepmd_says_that_it_lacks_the_wall():
    for extra, has_wall in (({}, True), (OFF, False)):
        text = for_deepmd.export(build(FRAMES, model=TINY | extra).model, b"", Path("a.dp"), None)[1]
        assert ("lacks the repulsive wall" in text) == has_wall


def test_deepmds_example_has_no_wall(tmp_path):
    assert compose(tmp_path, "experiment=water", "data.train=a")["model"]["short_range"]["zbl"] is False


def test_a_trained_dimer_repels_all_the_way_below_the_wall(tmp_path):
    train(tmp_path, "experiment=potential", "data.num_train=8", "data.num_val=2", "training.steps=10")
    model = runner.load(tmp_path)
    copper = model.type_map.index("Cu")
    distances = np.linspace(0.3, 0.97 * model.wall.radii[copper, copper].item(), 20)
    energies = [model.predict(["Cu"] * 2, [[0, 0, 0], [r, 0, 0]])["energy"].item() for r in distances]
    assert (np.diff(energies) < 0).all() and np.interp(0.5, distances, energies) > 300


def test_each_task_has_the_wall_of_its_own_data(tmp_path):
    config = compose(tmp_path / "run", *TINY_RUN, "training.steps=1")
    data = {}
    for name, distance in (("a", 0.6), ("b", 0.7)):
        (tmp_path / f"{name}.xyz").write_text(xyz([dimer(0, 1, distance), dimer(0, 1, 1.0)]))
        data[name] = config["data"] | dict.fromkeys(("train", "val"), str(tmp_path / f"{name}.xyz"))
    config |= {"data": None, "shared": ["descriptor"]}
    runner.run(config | {"tasks": {name: {"data": each} for name, each in data.items()}})
    swapped = {"a": {"data": data["b"]}, "b": {"data": data["a"]}, "c": {"data": data["b"]}}
    summary = runner.run(
        config | {"tasks": swapped, "init_from": config["run_dir"], "run_dir": str(tmp_path / "new")}
    )
    for run, expected in (("run", {"a": 0.6, "b": 0.7}), ("new", {"a": 0.6, "b": 0.6, "c": 0.7})):
        radii = {
            name: model.wall.radii[0, 1].item() for name, model in runner.load(tmp_path / run).tasks.items()
        }
        assert radii == pytest.approx(expected, abs=2e-4)
    assert {"a/holes", "b/holes", "c/holes"} <= summary["review"].keys()


def test_a_repetition_that_only_gains_a_wall_has_the_same_results(tmp_path):
    data = write_system(tmp_path / "data", [random_frame(0)])
    keys = [*TINY_RUN, f"data.train={data}", f"data.val={data}", "model.training_range=false"]
    for name, zbl in (("without", "false"), ("with", "true")):
        train(tmp_path / name, *keys, f"model.short_range.zbl={zbl}", "training.steps=1")
    runs = StoredRun(tmp_path / "without"), StoredRun(tmp_path / "with")
    assert not list(changed_results(*runs)) and "wall.radii" in next(added_tensors(*runs))
    assert "wall.radii" in next(changed_results(*runs[::-1]))
