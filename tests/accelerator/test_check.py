"""`python -m runner check`, the first command on a new machine, passes there for each domain."""

import pytest
import torch

from runner.base.signals import SignalWatch
from runner.config.check import check_config
from runner.experiment import launcher
from runner.experiment.promises import Promises
from tests.domains.language import harness as language
from tests.support.devices import ON_DEVICE
from tests.support.presets import DOMAINS
from tests.support.runs import compose

pytestmark = pytest.mark.gpu


# `test_own_parts.py` runs the command itself, on fields at stage 3.
@pytest.mark.parametrize(("domain", "stage"), [("fields", 0), ("atoms", 3), ("weather", 3), ("text", 3)])
def test_every_promise_holds_on_two_devices_in_bf16(tmp_path, domain, stage):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    keys = [ON_DEVICE, "training.processes=2", f"training.zero_stage={stage}", "training.precision=bf16"]
    if domain == "text":
        language.write_pairs(pairs := tmp_path / "pairs.jsonl", 7)
        config = language.config(tmp_path, language.write_model(tmp_path / "model", "llama"), pairs, *keys)
    else:
        config = compose(tmp_path, *DOMAINS[domain], *keys)
    with SignalWatch() as signals:
        promises = Promises(check_config(config), launcher.Launcher(signals, owns_process=False), 2, tmp_path)
        rows = list(promises.rows())
    assert [row for row in rows if row.verdict != "ok"] == []
    assert len(rows) == 5
