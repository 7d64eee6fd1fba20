"""What a release stored of custom code, sweeps, forks, LoRA runs and committees opens whole.

`projects/FORMAT/` has a sweep of two jobs, stopped at step 2 of 6, and a fork of the second job. Their
modules exist only in their `code/`. `losses.json` has the losses of the unbroken runs.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.runs import cli, rows

HERE = Path(__file__).parent


def losses(run):
    return [row["loss"] for row in rows(run) if row["split"] == "train"]


@pytest.mark.parametrize("sample", sorted(HERE.glob("projects/*")), ids=lambda sample: sample.name)
def test_a_stored_sweep_and_fork_resume_from_their_own_code(sample, tmp_path):
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    for folder in ("sweep", "fork"):
        cli("resume", folder, cwd=tmp_path)
    for run, expected in json.loads((sample / "losses.json").read_text()).items():
        assert losses(tmp_path / run) == pytest.approx(expected, rel=1e-10, abs=0)


@pytest.mark.parametrize("sample", sorted(HERE.glob("lora/*")), ids=lambda sample: sample.name)
def test_a_stored_lora_run_resumes_without_its_published_model(sample, tmp_path):
    shutil.copytree(sample, tmp_path, dirs_exist_ok=True)
    cli("resume", "run", "data.train=texts.jsonl", "data.val=texts.jsonl", cwd=tmp_path)
    expected = [json.loads(line)["loss"] for line in (sample / "unbroken.jsonl").read_text().splitlines()]
    assert losses(tmp_path / "run") == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("path", sorted(HERE.glob("models/*/*.committee")), ids=lambda path: path.stem)
def test_a_stored_committee_for_lammps_has_the_forces_of_its_first_member(path):
    """LAMMPS unpickles such a file, so the test must too."""
    first, second = (member._potential.model for member in pickle.loads(path.read_bytes()).members)
    case = json.loads(path.with_suffix(".json").read_text())
    forces = [model.predict(**case["arguments"])["force"] for model in (first, second)]
    np.testing.assert_allclose(forces[0], case["outputs"]["force"], rtol=1e-7)
    assert not np.allclose(*forces)
