"""The flags for atoms outside the training data, the curves with which a run ends, and unseen elements."""

import ase.io
import numpy as np
import pytest
import torch
from torch import nn

import runner
from runner.base.errors import InputError
from runner.base.signals import SignalWatch
from runner.cli import inference
from runner.domains import atomistic
from runner.domains.atomistic.data.frames import StoredFrame
from runner.domains.atomistic.training import curves, review
from runner.experiment.launcher import Launcher
from tests.domains.atomistic.harness import (
    NAMES,
    TINY,
    TINY_DPA3,
    TINY_RUN,
    build,
    random_frame,
    source_of,
    xyz,
)
from tests.domains.atomistic.test_wall import dimer
from tests.support.forks import fork
from tests.support.runs import compose, train


class Morse(nn.Module):
    """A pair potential with its minimum at 2.5 Å, less `cohesion` times the square of an atom's density."""

    rcut = 3.2

    def __init__(self, core=1.0, cohesion=0.0, dip=0.0, short_range=None):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.core, self.cohesion, self.dip = core, cohesion, dip

    def forward(self, graph):
        r, zeros = graph.vectors.norm(dim=1), torch.zeros(graph.types.shape, dtype=graph.vectors.dtype)
        if self.dip is None and len(r) and r.min() < 1:
            raise ValueError("too close")
        fade, x = (1 - (r / self.rcut) ** 20) ** 2, torch.exp(2 * (2.5 - r))
        by_pair = fade * (self.core * x * x - 2 * x) / 10 - (self.dip or 0) * torch.exp(
            -(((r - 2.2) / 0.1) ** 2)
        )
        excess = (zeros.index_add(0, graph.centre, fade) - 7).clamp_min(0)
        return self.scale * zeros.index_add(0, graph.centre, by_pair) - self.cohesion * excess**2


MORSE = {"_target_": f"{__name__}.Morse"}


def cubic(spacing, energy=0.0):
    arrays = {"coord": np.zeros((1, 3)), "box": spacing * np.eye(3), "force": np.zeros((1, 3))}
    return StoredFrame(np.zeros(1, int), (True,) * 3, arrays | {"energy": np.array([energy])})


CRYSTALS = source_of([cubic(2.45, 0.1), cubic(2.5), cubic(2.6, 0.1)], ["Cu"])


def reviewed(data=CRYSTALS, loss=None, model=MORSE, **options):
    built = build(data, loss, model | options)
    return built.task.review(lambda: built.model)


def flags(model, frame, names=NAMES):
    symbols = [names[kind] for kind in frame.types]
    return model.predict(symbols, frame.arrays["coord"], frame.arrays["box"], frame.periodic)[
        "extrapolation"
    ][:, 0]


def test_training_frames_are_inside_and_a_short_pair_is_outside(caplog):
    frames = [random_frame(seed) for seed in range(4)] + [dimer(0, 1, 1.0)]
    model = build(frames).model
    assert not any(flags(model, frame).any() for frame in [*frames, dimer(0, 1, 0.96)])
    assert "outside" not in caplog.text
    for distance in (0.8, 0.4):
        np.testing.assert_allclose(flags(model, dimer(0, 1, distance)), 1 - distance / 0.95)
    assert caplog.text.count("outside the training data") == 1
    assert "O-H pair is 0.80 Å apart, and the data has none below 1.00 Å" in caplog.text


def test_too_many_or_too_few_neighbours_are_outside(caplog):
    model = build(source_of([cubic(2.3), dimer(1, 1, 1.0)], ["Cu", "H"]), model=MORSE).model
    assert flags(model, cubic(2.3), ["Cu"]) == 0
    assert flags(model, cubic(4.0), ["Cu"]) == 1
    assert "One Cu atom has 0.0 neighbours; the data has 6.0 to 6.0" in caplog.text
    # Eight neighbours at 2.34 Å and six at 2.7 Å, which count 0.625 each. No pair is too short.
    dense = model.predict(["Cu"] * 2, [[0, 0, 0], [1.35] * 3], 2.7 * np.eye(3))["extrapolation"]
    np.testing.assert_allclose(dense, (8 + 6 * 0.625) / (6 * 1.1 + 1) - 1)


def test_only_the_owned_atoms_of_a_pair_list_are_judged():
    known = build(CRYSTALS, model=MORSE).model.training_range
    pairs = np.zeros(7, int), np.zeros(6, int), np.arange(1, 7), np.full(6, 2.5)
    assert known.extrapolation(*pairs, owned=np.array([0])).tolist() == [0]
    assert known.extrapolation(*pairs).tolist() == [0] + [1] * 6


def test_a_sound_potential_has_no_hole(caplog):
    caplog.set_level("INFO")
    assert reviewed().summary == {"dimers": ["Cu-Cu"], "volumes": [0.2, 2.0], "holes": []}
    assert (
        "Found no hole in 1 dimer curve(s) and the energy from 0.2 to 2 V0 (memory, frame 1)" in caplog.text
    )


@pytest.mark.parametrize(
    ("options", "hole"),
    [
        ({"cohesion": 1.0}, "The crystal at 0."),
        ({"core": 0.05, "short_range": {"zbl": False}}, "The Cu-Cu dimer attracts below"),
        ({"dip": 10.0}, "The Cu-Cu dimer lies"),
    ],
)
def test_a_hole_is_named(options, hole, caplog):
    assert any(each.startswith(hole) for each in reviewed(**options).summary["holes"])
    assert hole in caplog.text


def test_the_curves_are_the_models_energies():
    built = build(CRYSTALS, model=MORSE)
    model, frame = built.model, built.task.setup.train.reader.read(CRYSTALS.read([1])[0])
    (pair,), crystal = curves.dimer_curves(model, [(0, 0)], [{}]), curves.volume_curve(model, frame)
    energies = np.array(
        [model.predict(["Cu"] * 2, [[0, 0, 0], [r, 0, 0]])["energy"][0] for r in pair.coordinates]
    )
    np.testing.assert_allclose(pair.energies, energies - energies[-1], atol=1e-10)
    boxes = [2.5 * volume ** (1 / 3) * np.eye(3) for volume in (*crystal.coordinates, crystal.limit)]
    energies = np.array([model.predict(["Cu"], [[0, 0, 0]], box)["energy"][0] for box in boxes])
    np.testing.assert_allclose(crystal.energies, energies[:-1] - energies[-1], atol=1e-10)


def test_the_work_is_bounded_and_molecules_get_no_volume_curve(monkeypatch):
    monkeypatch.setattr(curves, "MOST_COST", 0)
    monkeypatch.setattr(review, "MOST_DIMERS", 3)
    summary = reviewed([random_frame(0)], model=TINY_DPA3).summary
    assert summary["dimers"] == ["O-O", "O-H", "H-H"] and 0.4 < summary["volumes"][0] < 0.8
    assert "volumes" not in reviewed([dimer(0, 1, 1.0)], model=TINY).summary


def test_models_with_further_inputs_or_a_table_are_reviewed(tmp_path):
    frames = [random_frame(0, spin=(7, 3), force_mag=(7, 3), fparam=2, aparam=(7, 1))]
    assert len(reviewed(frames, atomistic.EnerSpinLoss(), TINY).summary["dimers"]) == 6
    np.savetxt(tmp_path / "table", np.column_stack([np.linspace(0.9, 3, 4), np.zeros((4, 6))]))
    summary = reviewed([random_frame(0)], model=TINY, short_range={"table": str(tmp_path / "table")}).summary
    assert 0.2 < summary["volumes"][0] < 1


def test_a_run_ends_with_curves_and_predict_flags_atoms(tmp_path):
    (tmp_path / "train.xyz").write_text(xyz([random_frame(0), dimer(0, 1, 1.0)]))
    (tmp_path / "val.xyz").write_text(xyz([dimer(0, 1, 1.0), dimer(0, 1, 0.5)]))
    data = [f"data.{split}={tmp_path}/{split}.xyz" for split in ("train", "val")]
    summary = train(tmp_path / "run", *TINY_RUN, *data, "logging.plots=true")
    assert len(summary["review"]["dimers"]) == 6 and (tmp_path / "run" / "plots" / "curves.png").exists()
    assert inference.predict([tmp_path / "run"], {}, Launcher(SignalWatch(), owns_process=False)) == 0
    path = tmp_path / "run" / "predictions" / "predictions.extxyz"
    found = [atoms.arrays["extrapolation"] for atoms in ase.io.read(path, ":")]
    np.testing.assert_allclose(found, [[0, 0], [1 - 0.5 / 0.95] * 2], atol=1e-7)


def test_a_network_that_fails_on_a_dimer_still_finishes(tmp_path):
    (tmp_path / "train.xyz").write_text(xyz([cubic(2.5), cubic(2.6)], names=["Cu"]))
    config = compose(tmp_path / "run", *TINY_RUN, f"data.train={tmp_path}/train.xyz")
    summary = runner.run(config | {"model": MORSE | {"dip": None}})
    assert (summary["status"], summary["review"]) == ("finished", {"error": "too close"})


@pytest.mark.slow
def test_an_unseen_element_is_refused_before_training_and_in_every_use(tmp_path):
    for name, other in (("seen", 1), ("unseen", 2)):
        (tmp_path / f"{name}.xyz").write_text(xyz([dimer(0, other, 1.0), dimer(0, other, 1.2)]))
    keys = [*TINY_RUN, "model.type_map=[O,H,C]", f"data.train={tmp_path}/seen.xyz"]
    unseen = f"{tmp_path}/unseen.xyz"
    for split in ("val", "test"):
        with pytest.raises(InputError, match=r"data\.train lacks.*not trained on C,"):
            train(tmp_path / split, *keys, f"data.{split}={unseen}", "validation.sanity_batches=0")
        assert not list((tmp_path / split).glob("checkpoints/*"))
    train(tmp_path / "run", *keys, f"data.val={tmp_path}/seen.xyz")
    for job, path in ((inference.evaluate, tmp_path / "run"), (inference.predict, [tmp_path / "run"])):
        with pytest.raises(InputError, match="not trained on C,"):
            job(path, {"data.val": unseen}, Launcher(SignalWatch(), owns_process=False))
    with pytest.raises(InputError, match="not trained on C,"):
        atomistic.Calculator(tmp_path / "run").get_potential_energy(ase.io.read(unseen))
    with pytest.raises(InputError, match=r"began without.*init_from.*not trained on C,"):
        fork(tmp_path / "run", tmp_path / "fork", f"data.train={unseen}", "training.steps=4")
    # What the pretrained model has seen may be validated.
    tuning = [f"init_from={tmp_path}/run", f"data.train={unseen}", f"data.val={tmp_path}/seen.xyz"]
    assert train(tmp_path / "tuned", *keys, *tuning)["status"] == "finished"
