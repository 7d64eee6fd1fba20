"""Losses, scores and measurements: sums that no cut of a batch changes."""

import json

import ase.io
import numpy as np
import pytest
import torch

from runner.base.errors import InputError
from runner.domains import atomistic
from tests.domains.atomistic.harness import NAMES, TINY, TINY_DPA1, build, progress, random_frame

OPEN = (False, False, False)


def prefactors(*terms):
    return {f"{end}_pref_{term}": 1.0 for term in terms for end in ("start", "limit")}


def mixed_frames():
    """Of different sizes and periodicity, with labels that come and go, and one that lacks two types."""
    frames = []
    for seed, (n, periodic) in enumerate([(7, (True,) * 3), (4, OPEN), (1, OPEN), (5, (True, True, False))]):
        labels = {"spin": (n, 3), "gap": 2}
        if seed % 2:
            labels |= {"virial": 9, "hessian": 9 * n * n, "drdq": (n, 6), "dipole": 3, "dos": 4}
        else:
            labels |= {
                "atom_ener": n,
                "atom_pref": n,
                "force_mag": (n, 3),
                "atom_dipole": (n, 3),
                "atom_dos": (n, 4),
            }
        frames.append(random_frame(seed, n, periodic, **labels))
    frames[2].types[:] = 0
    return frames


PROPERTY = TINY | {"fitting": {"neuron": [5], "property_name": "gap"}}
SETTINGS = {
    "ener": (lambda: atomistic.EnerLoss(**prefactors("v", "ae", "pf", "h", "gf")), TINY),
    "spin": (atomistic.EnerSpinLoss, TINY_DPA1),
    "dipole": (atomistic.TensorLoss, TINY | {"atom_exclude_types": ["H"]}),
    "dos": (lambda: atomistic.DosLoss(**prefactors("dos", "cdf", "acdf")), TINY),
    "property": (atomistic.PropertyLoss, PROPERTY),
    "denoise": (lambda: atomistic.DenoiseLoss(corrupt_ratio=0.7), TINY),
}


@pytest.fixture(scope="module", params=SETTINGS)
def built(request):
    loss, model = SETTINGS[request.param]
    return build(mixed_frames(), loss(), model)


def whole_and_cut(built, training=True):
    frames = mixed_frames()
    return built.batch(frames, training), [
        built.batch([frame], training, [k]) for k, frame in enumerate(frames)
    ]


def test_the_cut_changes_no_gradient(built):
    whole, pieces = whole_and_cut(built)
    expected = built.gradients(built.loss(whole))
    torch.testing.assert_close(built.gradients(built.loss(*pieces)), expected, rtol=1e-9, atol=1e-10)
    # Sharded ranks must all reduce the same weights, whichever types and labels their frames have.
    assert all(built.gradients(built.loss(piece)).keys() == expected.keys() for piece in pieces)


def test_the_cut_changes_no_score(built):
    whole, pieces = whole_and_cut(built, training=False)
    scores = built.scores(whole)
    assert built.scores(*pieces) == pytest.approx(scores, rel=1e-10)
    assert built.task.objective in scores


@pytest.mark.parametrize("built", ["dipole", "dos", "property"], indirect=True)
def test_the_cut_changes_no_residual(built):
    whole, pieces = whole_and_cut(built)
    separately = [built.task.residuals(built.model, piece)[0] for piece in pieces]
    torch.testing.assert_close(built.task.residuals(built.model, whole), separately)


def test_the_recipe_is_json_and_complete(built):
    recipe = json.loads(json.dumps(built.recipe))
    assert build(mixed_frames(), built.task.loss, recipe).recipe == recipe


def test_parity_plots_show_the_scored_errors(built, tmp_path):
    batch = built.batch(mixed_frames(), training=False)
    with torch.no_grad():
        figure = built.task.figures(built.task.examples(built.model, batch), "")["parity"]
    assert f"RMSE {built.scores(batch)[built.task.objective]:.3g}" in figure.axes[0].get_title()


def test_scores_and_baselines_are_plain_errors_of_the_labelled_frames():
    frames = [
        random_frame(0, 7, force=None),
        random_frame(1, 4),
        random_frame(2, 4),
        random_frame(3, 6, energy=None),
    ]
    built = build(frames)
    scores = built.scores(built.batch(frames, training=False))
    predicted = [
        built.model.predict(np.array(NAMES)[f.types], f.arrays["coord"], f.arrays["box"]) for f in frames
    ]
    labels = np.concatenate([frame.arrays["force"] for frame in frames[1:]])
    forces = np.concatenate([outputs["force"] for outputs in predicted[1:]])
    energies = [
        (p["energy"] - f.arrays["energy"]) / len(f.types) for p, f in zip(predicted[:3], frames, strict=False)
    ]
    assert scores["rmse_f"] == pytest.approx(np.sqrt(np.mean((forces - labels) ** 2)))
    assert scores["mae_e"] == pytest.approx(np.abs(energies).mean())
    assert scores["baseline/rmse_f"] == pytest.approx(np.sqrt(np.mean(labels**2)))
    half_gap = (frames[1].arrays["energy"] - frames[2].arrays["energy"]).item() / 2
    assert scores["baseline/rmse_e"] == pytest.approx(abs(half_gap) / 4 * np.sqrt(2 / 3))


def test_terms_that_no_reference_covers():
    frame = random_frame(0, drdq=(7, 3, 2), atom_ener_coeff=(7, 1))
    built = build([frame], atomistic.EnerLoss(enable_atom_ener_coeff=True, **prefactors("gf")))
    outputs = built.model.predict(np.array(NAMES)[frame.types], frame.arrays["coord"], frame.arrays["box"])
    terms, labels = built.terms(built.batch([frame])), frame.arrays
    generalised = np.einsum("naq,na->q", labels["drdq"], outputs["force"] - labels["force"])
    assert terms["gf"].item() == pytest.approx(np.mean(generalised**2))
    energy = np.sum(outputs["atom_ener"] * labels["atom_ener_coeff"])
    assert terms["e"].item() == pytest.approx((energy - labels["energy"].item()) ** 2 / 7)


def test_a_term_with_one_prefactor_of_zero_is_kept():
    built = build([random_frame(0)], atomistic.EnerLoss(start_pref_e=0))
    assert built.task.loss_weights(progress(0.25))["e"] == 0.75


def test_training_on_forces_alone_keeps_the_energys_bias_and_baseline():
    frames = [random_frame(seed, 3 + seed) for seed in range(5)]
    for frame in frames:
        frame.arrays["energy"] -= 150 * len(frame.types)
    forces_only = atomistic.EnerLoss(start_pref_e=0, limit_pref_e=0)
    both, alone = build(frames), build(frames, forces_only)
    torch.testing.assert_close(alone.model.fitting.bias, both.model.fitting.bias)
    ours, expected = (each.scores(each.batch(frames, training=False)) for each in (alone, both))
    assert ours["baseline/rmse_e"] == pytest.approx(expected["baseline/rmse_e"])
    assert "e" not in alone.task.loss_weights(progress())

    unlabelled = build([random_frame(0, energy=None)], forces_only, val=frames)
    scores = unlabelled.scores(unlabelled.batch(frames, training=False))
    assert {"rmse_e", "baseline/rmse_f"} <= scores.keys()
    assert "baseline/rmse_e" not in scores


def test_preset_biases_are_kept_and_the_others_fitted():
    frames = [random_frame(seed, 3 + seed) for seed in range(4)]
    for frame in frames:
        frame.arrays["energy"][:] = np.array([-400.0, -13.0, -1000.0])[frame.types].sum()
    head = build(frames, model=TINY | {"preset_out_bias": {"H": -13.0}}).model.fitting
    np.testing.assert_allclose(head.bias.ravel(), [-400, -13, -1000])
    assert head.spread.unique().tolist() == [1]


def test_noise_follows_the_samples_key_and_its_label_undoes_it():
    frame = random_frame(0, energy=None, force=None)
    built = build([frame], atomistic.DenoiseLoss())
    first, again, other = (built.batch([frame], keys=[key]) for key in (1, 1, 2))
    assert torch.equal(first.graph.positions, again.graph.positions)
    assert not torch.equal(first.labels["atom_displacement"], other.labels["atom_displacement"])
    assert first.rows["coord"].tolist() == first.labels["atom_displacement"].any(1).nonzero().ravel().tolist()
    clean = built.task.setup.train.reader.read(built.task.spec.train[0].read([0])[0])
    noisy = built.task.loss.corrupt(clean, 1)
    np.testing.assert_allclose(noisy.coord + first.labels["atom_displacement"].numpy(), clean.coord)


def test_kalman_measurements_are_the_energy_and_groups_of_forces():
    frames = [random_frame(0), random_frame(1, 5, force=None)]
    built = build(frames)
    batch, outputs = built.batch(frames), built.model(built.batch(frames).graph)
    energy, *groups = built.task.measurements(progress(), num_groups=4, group_size=6)
    assert [m.kind for m in (energy, *groups)] == ["e", "f", "f", "f", "f"]
    expected = (batch.labels["energy"] - outputs["energy"]).ravel() / torch.tensor([7, 5])
    torch.testing.assert_close(torch.cat(energy.residuals(built.model, batch)), expected)
    of_atoms = (batch.labels["force"] - outputs["force"])[:7] / 7
    for group in groups:
        labelled, unlabelled = group.residuals(built.model, batch)
        assert len(unlabelled) == 0
        assert torch.cdist(labelled.view(6, 3), of_atoms).amin(1).max() < 1e-12


def test_kalman_refuses_terms_that_it_would_ignore():
    built = build([random_frame(0, virial=9)], atomistic.EnerLoss(**prefactors("v")))
    with pytest.raises(InputError, match=r"lkf.*'v'"):
        built.task.measurements(progress(), 4, 6)


def test_learning_curve_has_deepmds_columns(tmp_path):
    train = {"split": "train", "lr": 1e-3, "lr_ratio": 0.0, "loss": 4.0, "loss/mse_e": 0.01}
    records = [
        train | {"step": 5, "loss/mse_f": 1.0},
        train | {"step": 10, "loss/mse_f": 7.0},
        {"step": 10, "split": "val", "rmse_e": 0.5, "rmse_f": 0.25, "loss/e": 5.0, "loss/f": 4.0},
    ]
    build([random_frame(0)]).task.write_logs(records, tmp_path)
    curve = np.genfromtxt(tmp_path / "lcurve.out", names=True)
    assert (
        " ".join(curve.dtype.names) == "step rmse_val rmse_trn rmse_e_val rmse_e_trn rmse_f_val rmse_f_trn lr"
    )
    assert curve.tolist() == (10, 3, 2, 0.5, 0.1, 0.25, 2, 1e-3)


def test_ase_reads_the_predictions(tmp_path):
    frames = [random_frame(0), random_frame(1, 4, OPEN)]
    built = build(frames)
    path = built.task.write_predictions(built.model, lambda graph: graph, "", tmp_path / "predicted", 1)
    periodic, molecule = ase.io.read(path, ":")
    for atoms in (periodic, molecule):
        again = atoms.copy()
        again.calc = atomistic.Calculator(built.model)
        assert atoms.get_potential_energy() == pytest.approx(again.get_potential_energy(), abs=1e-12)
        np.testing.assert_allclose(atoms.get_forces(), again.get_forces(), atol=1e-12)
    np.testing.assert_allclose(periodic.cell, frames[0].arrays["box"])
    np.testing.assert_allclose(periodic.get_stress(), again.calc.get_stress(periodic), atol=1e-12)
