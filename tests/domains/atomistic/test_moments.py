"""What is particular to `model=moments` and to `experiment=atoms`. `test_families.py` has the symmetries."""

import numpy as np
import pytest
import torch
from ase.data import atomic_numbers, covalent_radii
from scipy.spatial.transform import Rotation
from scipy.special import eval_legendre

import runner
from runner.base.signals import SignalWatch
from runner.config.check import check_config
from runner.contracts import Draw
from runner.domains import atomistic
from runner.domains.atomistic.data.frames import MemorySet, Sample
from runner.domains.atomistic.families.moments.harmonics import Harmonics, degrees_of_rows
from runner.domains.atomistic.model import compiled
from runner.experiment.launcher import Launcher
from tests.domains.atomistic.harness import (
    NAMES,
    TINY_MOMENTS,
    build,
    default_dtype,
    random_frame,
    source_of,
    write_system,
)
from tests.support.runs import compose, train, weights

FRAMES = [random_frame(seed, 6 + seed, spin=(6 + seed, 3)) for seed in range(3)]
SMALL = ["model.radial_width=5", "model.channels=2", "model.fitting.neuron=[6]", "model.rcut=3.5"]
RECIPE = ["experiment=atoms", *SMALL, "training.steps=2", "training.batch_tokens=14"]


def predict(model, frame, **inputs):
    return model.predict(np.array(NAMES)[frame.types], frame.arrays["coord"], frame.arrays["box"], **inputs)


def test_the_harmonics_obey_the_addition_theorem_and_multiply_exactly():
    with default_dtype(torch.float64):
        harmonics = Harmonics(6)
    directions = torch.from_numpy(Rotation.random(9, random_state=0).apply([0, 0, 1]).T)
    values, degrees = harmonics(directions).numpy(), degrees_of_rows(6)
    for degree in range(7):
        rows = values[degrees == degree]
        np.testing.assert_allclose(
            rows.T @ rows, eval_legendre(degree, directions.T @ directions), atol=1e-12
        )
    np.testing.assert_allclose(values[1:4], directions, atol=1e-14)
    f, g = np.random.default_rng(0).normal(size=(2, 49, 3)) * (degrees <= 3)[:, None]
    product = harmonics.product(torch.from_numpy(f), torch.from_numpy(g)).numpy()
    np.testing.assert_allclose(values.T @ product, (values.T @ f) * (values.T @ g), atol=1e-11)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_degree": 1, "atom_exclude_types": ["C"]}, {"spin": {"use_spin": [True, False, True]}}],
)
def test_the_written_out_forces_and_their_gradients_are_those_of_autograd(options):
    built = build(FRAMES, model=TINY_MOMENTS | options)
    graph = built.batch([*FRAMES, random_frame(9, 1, (False,) * 3, spin=(1, 3))]).graph.expand(
        built.model.unit
    )

    def derivatives(shortcuts):
        vectors = graph.vectors.detach().requires_grad_()
        energies = built.model.atomic_outputs(graph, vectors, shortcuts)
        (gradient,) = torch.autograd.grad(energies.sum(), vectors, create_graph=True)
        return energies, gradient, built.gradients(energies.square().sum() + 100 * gradient.sin().sum())

    torch.testing.assert_close(derivatives(True), derivatives(False), rtol=1e-9, atol=1e-11)


def test_padding_to_a_few_shapes_changes_no_gradient():
    built = build(FRAMES, model=TINY_MOMENTS)
    samples = [Sample(MemorySet("memory", NAMES, FRAMES), number) for number in range(2)]
    draw = Draw(
        source="", training=True, dtype=torch.float64, update_key=0, sample_keys=[0, 1], few_shapes=True
    )
    padded, plain = built.task.collate(samples, draw), built.collate(samples)
    assert padded.graph.ends.shape[1] > plain.graph.ends.shape[1]
    torch.testing.assert_close(*(built.gradients(built.loss(batch)) for batch in (padded, plain)))


@pytest.mark.slow
def test_compiled_training_equals_eager_with_one_graph(monkeypatch, caplog):
    backend = torch._dynamo.lookup_backend("aot_eager")  # Generating C++ would take minutes.
    monkeypatch.setattr(compiled, "compile_fx", lambda *given, **_: backend(*given))
    ours, eager = (build(FRAMES, model=TINY_MOMENTS | {"max_degree": 2}) for _ in range(2))
    ours.model.compile()
    for frames in (FRAMES[:1], FRAMES[1:]):
        torch.testing.assert_close(*(each.gradients(each.loss(each.batch(frames))) for each in (ours, eager)))
    assert ours.model.compiled.num_graphs == 1 and "eagerly" not in caplog.text


def test_dipoles_turn_with_the_frame():
    frames = [random_frame(seed, dipole=3) for seed in range(2)]
    model = build(frames, atomistic.TensorLoss(pref_atomic=0), TINY_MOMENTS).model
    turn = Rotation.random(random_state=1).as_matrix()
    turned = frames[0]._replace(arrays={key: frames[0].arrays[key] @ turn.T for key in ("coord", "box")})
    expected = predict(model, frames[0])["dipole"] @ turn.T
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(predict(model, turned)["dipole"], expected, atol=1e-12)


def test_the_wall_starts_outside_the_bond_whatever_the_data_and_becomes_zbl():
    model = build(FRAMES, model=TINY_MOMENTS).model
    radii = covalent_radii[[atomic_numbers[name] for name in NAMES]]
    np.testing.assert_allclose(model.wall.radii, 1.1 * np.add.outer(radii, radii))
    distances = np.linspace(0.1, 0.9, 9)
    energies = [model.predict(["O", "C"], [[0, 0, 0], [r, 0, 0]])["energy"].item() for r in distances]
    assert (np.diff(energies) < 0).all()
    assert energies[0] == pytest.approx(3680, rel=0.01)  # ZBL's value in eV.


def test_far_below_the_data_only_the_wall_changes_whatever_the_weights():
    model = build(FRAMES, model=TINY_MOMENTS | {"short_range": {"zbl": False}}).model
    torch.nn.init.normal_(model.descriptor.radial.weight, std=3)
    shortest = model.descriptor.radial.shortest
    torch.testing.assert_close(shortest, model.training_range.shortest)
    closest = shortest[1, 1].item()

    def dimer(fraction):
        return model.predict(["H", "H"], [[0, 0, 0], [fraction * closest, 0, 0]])

    levelled, before = dimer(0.2), predict(model, FRAMES[0])["force"]
    shortest.zero_()
    np.testing.assert_allclose(predict(model, FRAMES[0])["force"], before, atol=1e-13)
    # At a depth d of 0.8, the layer sees the depth d (1 + (d / 0.2)⁴)^(−1/4), whose slope by d is below 1e-3.
    plain = dimer(1 - 0.8 * 257**-0.25)
    assert np.abs(plain["force"]).max() > 1e-6
    np.testing.assert_allclose(levelled["energy"], plain["energy"], rtol=1e-12)
    np.testing.assert_allclose(levelled["force"], plain["force"] * 257**-1.25, rtol=1e-8, atol=1e-15)


@pytest.mark.parametrize("has_wall", [True, False])
def test_fine_tuning_with_other_types_keeps_the_predictions_and_the_wall(has_wall):
    first = build(FRAMES, model=TINY_MOMENTS | {"short_range": {"zbl": has_wall}})
    torch.nn.init.normal_(first.model.descriptor.radial.pair_bias)
    sulphides = source_of([random_frame(7, 12)], ["S", "C", "H"])
    tuned = build(sulphides, model=TINY_MOMENTS | {"type_map": ["C", "S", "O", "H"]}, pretrained=first).model
    assert (tuned.wall is not None) == has_wall
    for name in ("energy", "force"):
        np.testing.assert_allclose(predict(tuned, FRAMES[0])[name], predict(first.model, FRAMES[0])[name])


def test_the_smooth_absolute_loss_is_that_of_its_formula():
    frames = [random_frame(0, virial=9)]
    loss = atomistic.EnerLoss(loss_func="smooth_mae", beta=[0.1, 2.0, 0.3], start_pref_v=1)
    built = build(frames, loss, TINY_MOMENTS)
    found, outputs = built.terms(built.batch(frames)), predict(built.model, frames[0])
    for term, label, size, beta in (("e", "energy", 7, 0.1), ("f", "force", 1, 2.0), ("v", "virial", 7, 0.3)):
        error = torch.from_numpy(outputs[label].ravel() - frames[0].arrays[label].ravel()) / size
        torch.testing.assert_close(
            found[term], torch.nn.functional.smooth_l1_loss(error, 0 * error, beta=beta)
        )


@pytest.mark.parametrize(
    ("labels", "terms"),
    [({}, ["f", "e"]), ({"virial": 9, "atom_ener": 7, "hessian": 441}, ["f", "e", "v", "ae", "h"])],
)
def test_the_recipe_trains_on_and_shows_every_label_of_the_data(labels, terms, tmp_path, capsys):
    data = write_system(tmp_path / "data", [random_frame(seed, **labels) for seed in range(5)])
    metrics = train(tmp_path / "run", *RECIPE, f"data.train={data}", "data.val_fraction=0.2")["val"]
    assert [name.removeprefix("loss/") for name in metrics if name.startswith("loss/")] == terms
    console = "".join(capsys.readouterr())
    assert all(f" rmse_{term} " in console for term in terms)
    assert "left out" not in console


@pytest.mark.parametrize("has_totals", [True, False])
def test_atomic_energies_share_the_bias_out_among_the_types_of_one_composition(has_totals):
    offsets, frames = np.array([-430.0, -13.0, -150.0]), [random_frame(s, energy=None) for s in range(2)]
    for types, _, arrays in frames:
        arrays |= {"atom_ener": offsets[types]} | (
            {"energy": offsets[types].sum(keepdims=True)} if has_totals else {}
        )
    model = build(frames, atomistic.EnerLoss(start_pref_ae=1, optional_terms=["ae"]), TINY_MOMENTS).model
    np.testing.assert_allclose(model.fitting.bias[:, 0], offsets)


def test_the_kalman_filter_trains_on_data_with_virials(tmp_path):
    data = write_system(tmp_path / "data", [random_frame(seed, virial=9) for seed in range(2)])
    keys = [*RECIPE, f"data.train={data}", f"data.val={data}", "optimizer=lkf"]
    before, after = (train(tmp_path / f"{n}", *keys, f"training.steps={n}")["val"] for n in (0, 8))
    assert after["rmse_f"] < before["rmse_f"] and "rmse_v" in after


def test_a_denoising_task_has_the_statistics_that_a_potential_would_share():
    noisy, plain = build(FRAMES, atomistic.DenoiseLoss(), TINY_MOMENTS), build(FRAMES, model=TINY_MOMENTS)
    assert torch.equal(noisy.model.descriptor.radial.shortest, plain.model.descriptor.radial.shortest)


@pytest.mark.slow
def test_two_tasks_share_the_network_and_one_starts_a_run_of_another_family(tmp_path):
    config = compose(tmp_path / "both", "experiment=potential_multitask", "training.steps=3")
    config["model"] = TINY_MOMENTS | {"fitting": {"neuron": [6], "dim_case_embd": 2}}
    for task in config["tasks"].values():
        task["data"] |= {"num_train": 4, "num_val": 2, "cells": 1}
    runner.run(config)
    noble, light = (runner.load(tmp_path / "both", branch=name) for name in ("noble", "light"))
    torch.testing.assert_close(noble.descriptor.state_dict(), light.descriptor.state_dict(), rtol=0, atol=0)
    assert not torch.equal(noble.fitting.case_code, light.fitting.case_code)

    start = ["experiment=potential", f"init_from={tmp_path}/both", "init.branch=noble", "init.bias=keep"]
    start += ["data.num_train=2", "data.num_val=1", "data.cells=1", "training.steps=0"]
    with pytest.raises(runner.InputError, match=r"init\.architecture=true"):
        train(tmp_path / "refused", *start)
    train(tmp_path / "one", *start, "init.architecture=true")
    for name, tensor in noble.named_parameters():
        assert torch.equal(weights(tmp_path / "one")[name], tensor)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The keys that start from a run of the recipe without changing it, and that run's metrics."""
    folder = tmp_path_factory.mktemp("first")
    data = write_system(folder / "data", [random_frame(0)])
    keys = [f"data.train={data}", f"data.val={data}", "model.training_range=false", "training.steps=0"]
    metrics = train(folder / "run", *RECIPE, *keys)["val"]
    return [*keys, f"init_from={folder}/run", "init.bias=keep"], metrics


def test_the_architecture_includes_the_wall_that_the_experiment_turns_off(first_run, tmp_path, capsys):
    keys = ["experiment=water", "model.type_map=[O,H,C]", "init.architecture=true", *first_run[0]]
    assert train(tmp_path, *keys)["val"]["rmse_f"] == first_run[1]["rmse_f"]
    assert "model.short_range.zbl=True (not False)" in "".join(capsys.readouterr())


def test_a_blend_is_refused_for_the_architecture_of_moments(first_run, tmp_path):
    keys = ["experiment=atoms", "model=se_a", "init.architecture=true", *first_run[0]]
    with pytest.raises(runner.InputError, match="takes no blend"):
        train(tmp_path, *keys, "model.short_range.zbl=true", "model.short_range.sw_rmax=1.0")


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("model.short_range.zbl=false", "model.short_range.zbl was True, not False"),
        ("model.atom_exclude_types=[2]", "model.atom_exclude_types was [], not ['C']"),
    ],
)
def test_a_change_of_the_head_must_be_asked_for(key, change, first_run, tmp_path, capsys):
    assert change in refusal(compose(tmp_path / "refused", *RECIPE, *first_run[0], key))
    train(tmp_path / "asked", *RECIPE, *first_run[0], key)
    assert f"{change}. The saved weights now predict something else" in "".join(capsys.readouterr())


def test_a_forgotten_scale_is_refused(tmp_path):
    data = write_system(tmp_path / "data", [random_frame(0, polarizability=9)])
    keys = [*RECIPE, "loss=tensor", f"data.train={data}", "training.steps=0"]
    train(tmp_path / "first", *keys, "model.fitting.scale=[1,2,3]")
    keys += [f"init_from={tmp_path}/first", "model.type_map=[C,H,O]"]
    assert "model.fitting.scale was [1.0, 2.0, 3.0], not 1.0" in refusal(compose(tmp_path / "refused", *keys))
    train_as_composed(compose(tmp_path / "reordered", *keys, "model.fitting.scale=[3,2,1]"))


def train_as_composed(config):
    """Trains as if every model option came from a preset. `runner.run` would count them as given."""
    config["init"]["may_change"] = []
    return Launcher(SignalWatch(), owns_process=False).train(check_config(config))


def refusal(config):
    with pytest.raises(runner.InputError, match="would predict something else") as caught:
        train_as_composed(config)
    return str(caught.value)
