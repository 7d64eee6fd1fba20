"""Checkpoints that DeePMD-kit 3.2.0 trained for eight steps on the frames below, less their optimizer state.

`dp_test.json` has the errors of the predictions that `dp test` wrote for the same frames.
"""

import json
from pathlib import Path

import pytest
import torch

import runner
from runner.base.errors import InputError
from runner.domains.atomistic.convert.checkpoint import read_checkpoint
from tests.domains.atomistic.harness import random_frame, write_system
from tests.support.runs import train

FOLDER = Path(__file__).parent / "checkpoints"


@pytest.mark.parametrize("name", ["se_e2_a", "se_atten_v2"])
def test_an_imported_model_has_the_errors_of_dp_test(name, tmp_path):
    data = write_system(tmp_path / "data", [random_frame(s, fparam=2, aparam=(7, 1)) for s in range(4)])
    keys = [f"init_from={FOLDER}/{name}.pt", "init.architecture=true", "init.bias=keep", "training.steps=0"]
    keys += [f"data.train={data}", f"data.val={data}", "training.precision=fp64"]
    scores = train(tmp_path / "run", "experiment=atoms", *keys)["val"]
    expected = json.loads((FOLDER / "dp_test.json").read_text())[name]
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-9)
    assert runner.load(tmp_path / "run").wall is None


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("descriptor", "use_econf_tebd", True),
        ("descriptor", "type", "dpa2"),
        ("fitting_net", "atom_ener", [1.0]),
        ("fitting_net", "type", "dipole"),
    ],
)
def test_an_option_without_a_counterpart_is_refused_by_name(section, key, value):
    content = torch.load(FOLDER / "se_atten_v2.pt", weights_only=True)
    content["model"]["_extra_state"]["model_params"][section][key] = value
    with pytest.raises(InputError, match=rf"model\.{section}\.{key}"):
        read_checkpoint(content)


@pytest.mark.parametrize("num_types", [3, 4, 8])
def test_a_type_table_has_the_skip_of_the_layer_that_it_is_stored_as(num_types):
    content = torch.load(FOLDER / "se_atten_v2.pt", weights_only=True)
    (key,) = (name for name in content["model"] if name.endswith("embedding_net.layers.0.matrix"))
    content["model"][key] = torch.zeros(num_types, 8)
    expected = {3: torch.zeros(3, 8), 4: torch.eye(4).repeat(1, 2), 8: torch.eye(8)}[num_types]
    assert torch.equal(read_checkpoint(content)[1]["descriptor.type_embedding.weight"], expected)
