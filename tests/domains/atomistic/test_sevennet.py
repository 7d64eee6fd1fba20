"""SevenNet's published weights. These tests need the extra `sevennet`, in an environment without MACE."""

from importlib.util import find_spec

import ase.build
import numpy as np
import pytest

import runner
from runner.domains import atomistic
from runner.domains.atomistic.export.for_lammps import count_hops
from tests.domains.atomistic.test_published import assert_same_predictions, write_labelled
from tests.support.folders import real_data
from tests.support.runs import assert_same_result

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("sevenn"), reason="needs sevenn")]


def train(run, *keys):
    """Composes the whole command, since the model chooses some of the experiment's values."""
    quiet = ["logging.plots=false", "logging.tensorboard=false", "training.device=cpu"]
    return runner.run(runner.compose("experiment=atoms", "model=sevennet", f"run_dir={run}", *quiet, *keys))


def their_calculator(name="7net-0"):
    from sevenn.calculator import SevenNetCalculator

    return SevenNetCalculator(name, device="cpu")


def crystal(seed, *arguments, **options):
    atoms = ase.build.bulk(*arguments, **options)
    atoms.rattle(0.1, seed=seed)
    return atoms


@pytest.mark.parametrize(("name", "precision"), [("7net-0", "fp32"), ("7net-l3i5", "fp64")])
def test_the_published_weights_give_their_calculators_predictions(tmp_path, name, precision):
    theirs = their_calculator(name)
    keys = write_labelled(tmp_path / "a.xyz", [crystal(0, "Mo", cubic=True)], theirs, shift=2)
    keys += [f"model.pretrained={name}", f"training.precision={precision}", "training.steps=0"]
    train(tmp_path / "run", *keys, "init.bias=keep")
    # The data has none of these elements, and the bond of VO is short for its covalent radii.
    oxide = ase.Atoms("VO", [[0, 0, 0], [1.58, 0.1, 0]], cell=[12, 12, 12], pbc=True)
    frames = [crystal(1, "Mo", cubic=True), crystal(2, "NaCl", "rocksalt", a=5.6), oxide]
    assert_same_predictions(tmp_path / "run/model.safetensors", theirs, frames, 1e-4)


def test_a_run_starts_from_the_models_own_energies_and_resumes(tmp_path):
    frames = [crystal(seed, "Mo", cubic=True) for seed in range(2)]
    keys = write_labelled(tmp_path / "a.xyz", frames, their_calculator(), shift=2)
    assert train(tmp_path / "start", *keys, "training.steps=0")["val"]["rmse_e"] < 1e-4
    train(tmp_path / "whole", *keys, "training.steps=2")
    train(tmp_path / "parts", *keys, "training.steps=2", "training.stop_at_step=1")
    train(tmp_path / "parts", *keys, "training.steps=2")
    assert_same_result(tmp_path / "parts", tmp_path / "whole")
    assert count_hops(runner.load(tmp_path / "whole")) == 5


def test_options_that_the_weights_do_not_fit_are_refused():
    with pytest.raises(runner.InputError, match="has no weights for Po"):
        atomistic.SevenNet(type_map=["Mo", "Po"])
    with pytest.raises(runner.InputError, match="the weights are for 5 Å"):
        atomistic.SevenNet(rcut=4.5)


def test_a_short_fine_tune_on_molybdenum_lowers_both_errors(tmp_path):
    keys = [f"data.train={real_data('atoms/mo_train.xyz')}", f"data.val={real_data('atoms/mo_test.xyz')}"]
    before = train(tmp_path / "before", *keys, "training.steps=0")["val"]
    after = train(tmp_path / "after", *keys, "training.steps=20")["val"]
    errors = np.array([[each["rmse_f"], each["rmse_e"]] for each in (before, after)])
    assert (errors[1] < errors[0]).all(), errors
