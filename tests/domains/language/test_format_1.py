"""A run that format 1 stored, stopped at step 1 of 3. `unbroken.jsonl` is that release's log of all steps.

It has what has changed since: texts that spell their start and end tokens, a line with both `text` and
`messages`, Muon on the embeddings, and a mixture of experts whose balance loss was not added.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.runs import cli, rows

SAMPLE = Path(__file__).with_name("format_1")


def test_it_is_evaluated_and_resumes_with_the_values_that_it_began_with(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    data = ["data.train=texts.jsonl", "data.val=texts.jsonl"]
    expected = [json.loads(line)["loss"] for line in (SAMPLE / "unbroken.jsonl").read_text().splitlines()]
    # Each step has all samples, so the weights of step 1 have the loss of step 2.
    told = cli("evaluate", "run", "weights=run/checkpoints/step_00000001", *data, cwd=tmp_path).stdout
    assert json.loads(told.splitlines()[-1])["loss"] == pytest.approx(expected[1], rel=1e-6)
    cli("resume", "run", *data, cwd=tmp_path)
    assert [row["loss"] for row in rows(tmp_path / "run")] == pytest.approx(expected, rel=1e-6)
