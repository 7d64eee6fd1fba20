"""A user's own config files, as editors save them and as nobody should write them."""

import pytest
import yaml

from runner.base.errors import InputError
from runner.store.stored_run import StoredRun
from tests.support.runs import QUIET, TINY_DARCY, cli

CLEAN = """\
# @package _global_
defaults:
  - override /optimizer: adam
logging:
  every_steps: &often 7
  wandb_project: étude
checkpoint:
  every_steps: *often
"""
SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "blanks": ("\n" + CLEAN.replace("\n", "  \n\n")).encode(),
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
REFUSED = {
    "is not UTF-8 text": CLEAN.encode("utf-16"),
    "line 5": CLEAN.replace("  every", "\tevery").encode(),
    "duplicate key": (CLEAN + "logging: {}\n").encode(),
    "aliases stand for over 10000 values": BOMB.encode(),
    "its aliases stand for": b"loop: &loop [*loop]",
    "nested deeper than 40": b"a: " + b"[" * 50 + b"]" * 50,
    "larger than the 4 MiB": b"#" * (5 << 20),
    "is not a valid config": b"a: !!python/object/apply:os.getpid []",
}


def composed(printed, folder, content, status=0):
    (folder / "experiment").mkdir(parents=True)
    (folder / "experiment" / "mine.yaml").write_bytes(content)
    return printed("--config-dir", folder, "--cfg", "job", "experiment=mine", status=status)


@pytest.mark.parametrize("form", SAVED)
def test_any_usual_form_gives_the_clean_files_config(tmp_path, printed, form):
    config = yaml.safe_load(composed(printed, tmp_path / "my conf, é=1", SAVED[form]))
    assert config["optimizer"]["_target_"] == "runner.optim.Adam"
    assert (config["logging"]["wandb_project"], config["checkpoint"]["every_steps"]) == ("étude", 7)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_named_with_the_cause(tmp_path, printed, cause):
    told = composed(printed, tmp_path, REFUSED[cause], status=2)
    assert cause in told
    assert "experiment/mine.yaml" in told


@pytest.mark.slow
def test_a_part_spelt_out_over_a_default_one_is_told_the_cure(tmp_path):
    (tmp_path / "experiment").mkdir()
    part = "loss: {_target_: torch.nn.L1Loss, reduction: none}"
    for name, text in {"merged": part, "cured": f"defaults: [override /loss: null]\n{part}"}.items():
        (tmp_path / "experiment" / f"{name}.yaml").write_text(f"# @package _global_\n{text}")
    told = cli("--config-dir", ".", "experiment=merged", cwd=tmp_path, status=2).stderr
    assert "`- override /loss: null`" in told
    cli("--config-dir", ".", "experiment=cured", *TINY_DARCY, *QUIET, cwd=tmp_path)


def test_a_saved_config_has_the_same_limits(tmp_path):
    (tmp_path / "config.yaml").write_text("training: {}\n" + BOMB)
    with pytest.raises(InputError, match=r"config\.yaml: its aliases"):
        assert StoredRun(tmp_path).config


def test_the_sweep_presets_outlast_a_users_search_path(tmp_path, printed):
    keys = [f"hydra.searchpath=['file://{tmp_path}']", "multirun_sweeps=seeds"]
    assert "MULTIRUN" in printed(*keys, "--cfg", "hydra")
