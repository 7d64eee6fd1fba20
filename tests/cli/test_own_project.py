"""A project of one's own: `new`, `./conf`, mappings on the command line, and `runner.compose`."""

import json

import hydra
import pytest
import yaml

import runner
from runner.config.check import check_config
from runner.store.stored_run import StoredRun
from tests.support.project import write_project
from tests.support.runs import TINY_DARCY, cli


@pytest.mark.slow
def test_three_commands_lead_from_nothing_to_a_ranked_sweep(tmp_path):
    *_, enter, sweep, compare = cli("new", "my-study", cwd=tmp_path).stdout.splitlines()
    assert enter.split() == ["cd", "my-study"]
    project = tmp_path / "my-study"
    cli(*sweep.split()[3:], "logging.plots=false", cwd=project)
    table = cli(*compare.split()[3:], cwd=project).stdout
    jobs = [StoredRun(path.parent) for path in project.glob("outputs/*/*/summary.json")]
    by_rate = {}
    for job in jobs:
        by_rate.setdefault(job.config["schedule"]["start_lr"], []).append(job.summary["val"]["accuracy"])
    assert [len(values) for values in by_rate.values()] == [3] * 4
    lines = [line.split() for line in table.splitlines() if "±" in line]
    means = [sum(by_rate[float(words[0])]) / 3 for words in lines]
    assert len(means) == 4 and means == sorted(means, reverse=True) and means[0] > 0.95


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("darcy", "Try my_darcy"),
        ("seeds", "Try my_seeds"),
        ("2d", "begins with a letter"),
        ("null", "a word"),
    ],
)
def test_new_refuses_a_name_that_no_experiment_can_have(tmp_path, printed, name, cure):
    assert cure in printed("new", name, status=2)
    assert not any(tmp_path.iterdir())


def test_new_overwrites_nothing(tmp_path, printed):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "model.py").write_text("precious")
    assert "model.py would be overwritten" in printed("new", "mine", status=2)
    assert [path.read_text() for path in (tmp_path / "mine").iterdir()] == ["precious"]


def test_conf_is_found_unless_another_folder_is_named(tmp_path, printed):
    write_project(tmp_path)
    (tmp_path / "other" / "experiment").mkdir(parents=True)
    (tmp_path / "other" / "experiment" / "mine.yaml").write_text("# @package _global_\nseed: 7\n")
    shown = ("experiment=mine", "--cfg", "job")
    assert yaml.safe_load(printed(*shown))["model"] == {"_target_": "mine.net.Net"}
    assert yaml.safe_load(printed("--config-dir", "other", *shown))["seed"] == 7
    assert " mine," in printed("--help").partition("experiment:")[2].partition(":")[0]


@pytest.mark.slow
def test_the_commands_on_a_run_find_options_in_conf_too(tmp_path):
    write_project(tmp_path)
    (tmp_path / "conf" / "data").mkdir()
    points = {"_target_": "my_sets.points.Points"}
    data = {"_target_": "runner.data.Datasets", "train": points, "val": points, "test": points}
    (tmp_path / "conf" / "data" / "with_test.yaml").write_text(yaml.safe_dump(data))
    cli("experiment=mine", "run_dir=a", cwd=tmp_path)
    output = cli("evaluate", "a", "data=with_test", "split=test", cwd=tmp_path).stdout
    assert json.loads(output.splitlines()[-1]) == StoredRun(tmp_path / "a").summary["val"]


def test_a_file_that_a_built_in_option_would_hide_is_refused(tmp_path, printed):
    (tmp_path / "conf" / "optimizer").mkdir(parents=True)
    (tmp_path / "conf" / "optimizer" / "adam.yaml").write_text("_target_: torch.optim.Adam\n")
    printed("--cfg", "job")
    refusal = printed("optimizer=adam", status=2)
    assert "optimizer=adam is built in" in refusal and "conf/optimizer/adam.yaml" in refusal


@pytest.mark.slow
def test_a_mapping_needs_no_plus_but_its_keys_are_still_checked(printed):
    for plus in ("", "+"):
        shown = printed("optimizer=hybrid_muon", plus + "optimizer.routes={head:adamw}", "--cfg", "job")
        assert yaml.safe_load(shown)["optimizer"]["routes"] == {"head": "adamw"}
    assert runner.compose("data=fields", "data.axes={XY:pcn}")["data"]["axes"] == {"XY": "pcn"}
    assert "Did you mean 'steps'" in printed("training={stepz:3}", status=2)
    assert "Did you mean 'training'" in printed("trainig={steps:3}", status=2)


def test_compose_gives_the_config_of_the_command(tmp_path, monkeypatch):
    keys = ["experiment=mine", "optimizer=hybrid_muon", "training.steps=1", "run_dir=a"]
    cli(*keys, cwd=write_project(tmp_path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    config = runner.compose(*keys)
    assert check_config(config).as_dict() == StoredRun(tmp_path / "a").config
    (tmp_path / "conf").rename(tmp_path / "settings")
    assert runner.compose(*keys, config_dir="settings") == config


def test_compose_leaves_the_programs_own_hydra_running(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert runner.compose("seed=3")["seed"] == 3
        assert hydra.compose("theirs").answer == 42


def test_a_composed_preset_does_not_count_as_a_wish_to_change_a_pretrained_model(tmp_path):
    runner.run(runner.compose(*TINY_DARCY, "model.act=relu", f"run_dir={tmp_path}/a", "logging.plots=false"))
    with pytest.raises(runner.InputError, match=r"model\.act was relu"):
        runner.start(runner.compose(*TINY_DARCY, f"init_from={tmp_path}/a", f"run_dir={tmp_path}/b"))


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (["training.stepz=3"], "Did you mean 'steps'"),
        (["optimizer=hybrid_moun"], "Did you mean 'hybrid_muon'"),
        (["seed=0,1"], "loop over"),
        (["multirun_sweeps=seeds"], "loop over"),
        ([["seed=0"]], "one string"),
        (["-m"], "one string"),
    ],
)
def test_compose_names_the_cure(arguments, cure):
    with pytest.raises(runner.InputError, match=cure):
        runner.compose(*arguments)
    with pytest.raises(runner.InputError, match="no such folder"):
        runner.compose(config_dir="nowhere")
