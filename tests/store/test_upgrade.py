"""A file of an earlier format is read as today's, and a run keeps the values that it began with."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import runner
from runner.config.check import check_config, idle_warnings
from runner.config.overrides import apply
from runner.config.recipes import options_class
from runner.domains.atomistic.model import parse_options
from runner.store import upgrade
from runner.store.stored_run import StoredRun
from tests.support.parts import snapshot
from tests.support.runs import QUIET, TINY_DARCY, assert_same_bits, cli, summary, train

HERE = Path(__file__).parent
CONFIGS = sorted([*HERE.glob("runs/*/*/config.yaml"), *HERE.glob("formats/*/config.yaml")])


def as_first_release_saved_it(run, change):
    """Rewrites a run's config without what that release lacked."""
    config = yaml.safe_load((run / "config.yaml").read_text())
    del config["format"], config["training"]["pipeline_parallel"]
    change(config)
    (run / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return config


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: str(path.parent.relative_to(HERE)))
def test_upgrading_is_pure_and_gives_a_valid_config(path):
    stored = yaml.safe_load(path.read_text())
    before = copy.deepcopy(stored)
    config = upgrade.upgraded("config", stored, path)
    assert stored == before
    assert upgrade.upgraded("config", {"format": upgrade.FORMAT, **config}, path) == config
    settings = check_config(config)
    assert settings.training.steps == stored["training"]["steps"]
    assert list(idle_warnings(settings.as_dict())) == []


@pytest.mark.parametrize("target", upgrade.VALUES_OF_FORMAT_1)
def test_each_old_value_belongs_to_an_option_whose_default_is_another(target):
    defaults = options_class(target).defaults()
    assert all(defaults[key] != value for key, value in upgrade.VALUES_OF_FORMAT_1[target].items())


def test_a_weather_run_keeps_the_limit_that_chose_its_climatology():
    stored = yaml.safe_load((HERE / "runs" / "1" / "weather_seasons" / "config.yaml").read_text())
    stored["data"]["max_memory_gb"] = 64.0
    assert upgrade.upgraded("config", stored, "")["data"]["climatology_harmonics_gb"] == 64.0


@pytest.mark.parametrize(
    ("keys", "section", "kept"),
    [
        ({"model.num_ensemble": 2}, "model", {"ensemble": "fixed"}),
        ({"tasks.a.model.num_ensemble": 2}, "model", {"ensemble": "fixed"}),
        ({"model.aurora_file": "a.ckpt"}, "model", {"aurora_options": False}),
        ({"data.bounds.q": [0, None]}, "data", {"inward_gradient": False}),
        ({"loss.kernel_crps_weight": 1.0}, "loss", {"almost_fair_crps_alpha": 1.0}),
        ({"loss.almost_fair_crps_alpha": 0.5}, "loss", {"almost_fair_crps_alpha": 0.5}),
    ],
)
def test_a_weather_run_keeps_the_old_values_that_have_an_effect_or_were_given(keys, section, kept):
    stored = apply(yaml.safe_load((HERE / "runs" / "1" / "weather" / "config.yaml").read_text()), keys)
    assert upgrade.upgraded("config", stored, "")[section].items() >= kept.items()


def test_a_mace_run_goes_on_with_the_architecture_of_its_own_config():
    stored = yaml.safe_load((HERE / "runs" / "1" / "potential_dpa3" / "config.yaml").read_text())
    stored["init"]["architecture"] = True
    assert upgrade.upgraded("config", stored, "")["init"]["architecture"] is True
    stored["model"] = {"_target_": "runner.domains.atomistic.Mace"}
    assert upgrade.upgraded("config", stored, "")["init"]["architecture"] is False
    in_a_task = {
        "model": {"_target_": "a.B"},
        "tasks": {"one": {"model": stored["model"]}},
        "init": stored["init"],
    }
    assert upgrade.upgraded("config", in_a_task, "")["init"]["architecture"] is False


def test_a_mace_among_other_tasks_keeps_the_options_that_it_was_trained_with():
    def mace(rcut):
        return {
            "_target_": "a.Wrapper",
            "network": {"_target_": "runner.domains.atomistic.Mace", "rcut": rcut},
        }

    recipe = {"_target_": "runner.MultiTask", "tasks": {"a": mace(4), "b": {"_target_": "a.B", "rcut": 4}}}
    header = {"recipe": recipe, "origins": {"a": mace(5), "b": {"_target_": "a.B", "rcut": 5}}}
    result = upgrade.upgraded("model", header, "")
    assert result["origins"] == header["origins"] | {"a": result["recipe"]["tasks"]["a"]}
    assert result["origins"]["a"]["network"]["rcut"] == 4


def test_a_potential_keeps_its_blend_and_gets_no_wall():
    stored = yaml.safe_load((HERE / "runs" / "1" / "potential" / "config.yaml").read_text())
    stored["tasks"] = {"plain": {}, "zbl": {"model": {"short_range": {"zbl": True, "sw_rmax": 1.2}}}}
    tasks = check_config(upgrade.upgraded("config", stored, "")).each_task()
    plain, zbl = (parse_options(task.model) for task in tasks.values())
    assert (plain.short_range.zbl, plain.short_range.blends) == (False, False)
    assert zbl.short_range.blends and zbl.short_range.switch_range == (0.8, 1.2)
    assert plain.training_range is plain.keep_all_neighbours is False
    recipe = stored["model"] | {"short_range": stored["model"]["short_range"] | {"zbl": True}}
    saved = upgrade.upgraded("model", {"recipe": recipe, "origins": {}}, "")["recipe"]
    assert parse_options(saved).short_range.blends


def test_reading_a_stored_run_changes_nothing(tmp_path):
    run = StoredRun(shutil.copytree(HERE / "formats" / "1", tmp_path / "run"))
    before = snapshot(run.path)
    assert run.config["loss"]["equal_channels"] is False
    assert (run.summary["status"], run.summary["step"], run.provenance["processes"]) == ("stopped", 4, 2)
    assert run.rows == [json.loads(line) for line in run.metrics_file.read_text().splitlines()]
    assert snapshot(run.path) == before


@pytest.mark.parametrize("version", [upgrade.FORMAT + 1, 0, "2"])
def test_a_config_of_an_unknown_format_is_refused(tmp_path, version):
    config = yaml.safe_load(CONFIGS[0].read_text()) | {"format": version}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(runner.InputError, match=r"config\.yaml has format"):
        assert StoredRun(tmp_path).config
    with pytest.raises(runner.InputError, match="has format"):
        runner.run(config)


@pytest.mark.slow
def test_a_first_command_that_now_gives_another_config_is_refused_and_names_resume(tmp_path):
    keys = [*TINY_DARCY, "optimizer=lkf", "training.steps=3"]
    train(tmp_path / "unbroken", *keys, "optimizer.rule=deepmd")
    train(tmp_path / "old", *keys, "optimizer.rule=deepmd", "training.stop_at_step=1")
    config = as_first_release_saved_it(tmp_path / "old", lambda config: config["optimizer"].pop("rule"))
    before = snapshot(tmp_path / "old")
    message = cli(*keys, *QUIET, "run_dir=old", cwd=tmp_path, status=2).stderr
    assert "optimizer.rule: deepmd in the run, now scaled" in message
    assert f"python -m runner resume {tmp_path / 'old'}" in message
    assert snapshot(tmp_path / "old") == before
    cli("resume", "old", cwd=tmp_path)
    assert_same_bits(tmp_path / "old", tmp_path / "unbroken")

    # The saved config also keeps its meaning where a user hands it over, and takes overrides of newer keys.
    runner.run(config | {"run_dir": str(tmp_path / "python")})
    assert StoredRun(tmp_path / "python").config["optimizer"]["rule"] == "deepmd"
    for override, rule in (("seed=0", "deepmd"), ("optimizer.rule=scaled", "scaled")):
        composed = cli("--config-path", "old", "--cfg", "job", override, cwd=tmp_path).stdout
        assert yaml.safe_load(composed)["optimizer"]["rule"] == rule


@pytest.mark.slow
def test_a_first_command_heeds_an_edited_experiment(tmp_path):
    (experiment := tmp_path / "conf" / "experiment" / "mine.yaml").parent.mkdir(parents=True)
    command = ["--config-dir", "conf", "experiment=mine", *TINY_DARCY, *QUIET, "run_dir=run"]
    experiment.write_text("# @package _global_\ntraining: {stop_at_step: 2, device: cpu}\n")
    cli(*command, cwd=tmp_path)
    as_first_release_saved_it(tmp_path / "run", lambda config: None)
    experiment.write_text("# @package _global_\nseed: 1\n")
    assert "seed: 0 in the run, now 1" in cli(*command, cwd=tmp_path, status=2).stderr
    experiment.write_text("# @package _global_\ntraining: {device: cpu}\n")
    cli(*command, cwd=tmp_path)
    assert summary(tmp_path / "run")["status"] == "finished"


def test_a_model_file_of_this_format_needs_its_checksum(tmp_path):
    content = (HERE / "models" / "2" / "se_a.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(content.replace(b'"sha256"', b'"sha25x"'))
    with pytest.raises(runner.InputError, match="checksum"):
        runner.load(tmp_path / "model.safetensors")


@pytest.mark.parametrize("version", ["1", "2"])
def test_another_programs_metadata_does_not_change_a_model_file(tmp_path, version):
    path = HERE / "models" / version / "se_a.safetensors"
    metadata = safe_open(path, "pt").metadata() | {"format": "pt", "dtype": "float16"}
    save_file(load_file(path), tmp_path / "model.safetensors", metadata)
    torch.testing.assert_close(
        runner.load(tmp_path / "model.safetensors").state_dict(), runner.load(path).state_dict()
    )
