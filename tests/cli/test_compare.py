import csv
import io
import json
import shutil
import statistics
import subprocess
import sys

import numpy as np
import pytest
import yaml
from matplotlib.figure import Figure

import runner
from runner.cli.main import main
from runner.config.check import check_config, experiment_values
from runner.experiment.curves import mean_curves
from runner.store.run_record import config_keys, read_record
from runner.store.stored_run import StoredRun, runs_in
from tests.support import project
from tests.support.compared import ADAM, ADAMW, as_sweep, scored_by, train
from tests.support.folders import ROOT
from tests.support.runs import cli, environment

RATES, SEEDS = (0.001, 0.01, 0.1), (0, 1, 2)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    """A folder with a sweep over three learning rates and three seeds, and the objectives of each rate."""
    sweep = as_sweep(tmp_path_factory.mktemp("runs") / "sweep")
    objectives = {
        lr: [train(sweep / str(3 * place + seed), lr, seed=seed) for seed in SEEDS]
        for place, lr in enumerate(RATES)
    }
    return sweep.parent, objectives


@pytest.fixture
def copy(grid, tmp_path):
    return shutil.copytree(grid[0], tmp_path / "runs")


@pytest.fixture
def compare(capsys, monkeypatch, tmp_path):
    """Runs the command in a terminal of 100 columns, and returns what it prints."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")

    def call(*arguments, status=0, plot=False):
        capsys.readouterr()
        assert main(["compare", *map(str, arguments), *["plot=false"] * (not plot)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call


@pytest.fixture
def figures(monkeypatch):
    saved, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (saved.append(self), save(self, *a, **k)))
    return saved


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def column(records, name):
    return [record[name] for record in records]


def tables(folder):
    """The runs that are ranked against each other."""
    records = runner.runs(folder)
    numbers = set(column(records, "table"))
    return sorted(sorted(each["run"] for each in records if each["table"] == number) for number in numbers)


@pytest.mark.slow
def test_seeds_are_one_line_and_lines_are_ranked(grid, compare):
    folder, objectives = grid
    records = runner.runs(folder)
    assert column(records, "schedule.start_lr") == sorted(RATES, key=lambda lr: sum(objectives[lr]))
    for rank, record in enumerate(records, 1):
        values = objectives[record["schedule.start_lr"]]
        assert (record["rank"], record["n"]) == (rank, 3)
        assert (record["mean"], record["deviation"]) == (statistics.fmean(values), statistics.stdev(values))
        assert StoredRun(folder / record["run"]).summary["objective"] == min(values)
    header, first, *_ = compare(folder).splitlines()
    assert header.split()[:3] == ["start_lr", "n", "loss"]
    assert f"{records[0]['mean']:.4g} ± {records[0]['deviation']:.2g}" in first
    assert records[0]["run"].startswith("sweep/") and records[0]["run"] in first
    each = runner.runs(folder, group=False)
    assert column(each, "mean") == sorted(value for values in objectives.values() for value in values)
    assert column(runner.runs(folder, top=2), "mean") == column(records, "mean")[:2]


def test_json_csv_and_python_have_the_same_data(grid, compare, tmp_path):
    records = runner.runs(grid[0])
    assert json.loads(compare(grid[0], "format=json", plot=True)) == records
    assert (tmp_path / "compare.png").exists()
    rows = list(csv.DictReader(io.StringIO(compare(grid[0], "format=csv"))))
    for name in ("schedule.start_lr", "mean", "deviation", "n", "val/loss"):
        assert list(map(float, column(rows, name))) == column(records, name)


@pytest.mark.parametrize(
    ("function", "mode", "choose"), [("closeness", "max", max), ("distance", "min", min)]
)
def test_the_order_follows_the_direction_of_the_objective(tmp_path, function, mode, choose):
    values = [
        train(tmp_path / f"{lr}_{s}", lr, seed=s, **scored_by(function, mode))
        for lr in (1e-3, 0.1)
        for s in (0, 1)
    ]
    first, second = runner.runs(tmp_path)
    assert first["mean"] == choose(first["mean"], second["mean"]) != second["mean"]
    assert StoredRun(first["path"]).summary["objective"] == choose(values)


def test_a_line_is_within_the_spread_of_the_larger_deviation(copy, compare):
    for job, value in enumerate([0.9, 1.0, 1.1, 1.0, 1.2, 1.4, 1.3, 1.4, 1.5]):
        edit_json(copy / "sweep" / str(job) / "summary.json", objective=value + 0.01 * (job < 3))
    assert column(runner.runs(copy), "within_spread") == [False, True, False]
    assert [line.endswith("within the spread of the first") for line in compare(copy).splitlines()[1:4]] == [
        False,
        True,
        False,
    ]


@pytest.mark.slow
def test_the_edge_of_a_range_counts_runs_that_failed_or_were_filtered(copy, compare):
    assert "The best schedule.start_lr, 0.1, is at the edge" in compare(copy)
    assert runner.runs(copy, where={"start_lr": [0.001, 0.01]})[0]["at_edge"] == []
    train(copy / "other", 1.0, optimizer={"_target_": ADAMW}, training__stop_at_step=1)
    assert runner.runs(copy)[0]["at_edge"] == ["schedule.start_lr"]
    with pytest.raises(runner.RunError):
        train(copy / "diverged", 1e300)
    assert "edge" not in compare(copy)


def test_failed_and_unfinished_runs_are_counted_and_not_averaged(grid, copy, compare):
    sweep = copy / "sweep"
    edit_json(sweep / "6" / "summary.json", status="failed", objective=0.0)
    edit_json(sweep / "7" / "summary.json", objective=None)
    edit_json(sweep / "0" / "summary.json", status="running", objective=0.0)
    for job in "345":
        edit_json(sweep / job / "summary.json", status="stopped", step=2, dropped_at_step=2, objective=0.0)
    (sweep / "9").mkdir()
    (sweep / "9" / "config.yaml").write_text(
        (sweep / "0" / "config.yaml").read_text().replace("seed: 0", "seed: 3", 1)
    )
    by_rate = {record["schedule.start_lr"]: record for record in runner.runs(copy)}
    high, middle, low = by_rate[0.1], by_rate[0.01], by_rate[0.001]
    assert (high["n"], high["mean"], high["failed"], high["not_finite"]) == (1, grid[1][0.1][2], 1, 1)
    assert (middle["n"], middle["mean"], middle["rank"], middle["dropped"]) == (0, None, None, 3)
    assert (low["mean"], low["running"], low["planned"]) == (statistics.fmean(grid[1][0.001][1:]), 1, 1)
    assert tables(copy) == [sorted([high["run"], middle["run"], low["run"]])]
    text = " ".join(compare(copy).split())
    assert "10 runs: 3 finished, 1 not finite (sweep/7), 1 failed (sweep/6), 3 dropped by halving," in text
    edit_json(sweep / "8" / "summary.json", objective=0.0)
    assert "rests on fewer seeds than others: 1 against 2." in compare(copy)


def test_a_nan_objective_has_no_rank_and_gives_valid_json(tmp_path, compare):
    train(tmp_path / "run", **scored_by("undefined", "max"))
    (record,) = json.loads(compare("run", "format=json", plot=True), parse_constant=pytest.fail)
    assert (record["status"], record["rank"], record["mean"]) == ("not finite", None, None)


@pytest.mark.slow
def test_objectives_that_do_not_compare_get_tables_of_their_own(tmp_path, compare):
    others = {
        "other_data": {"data__val__seed": 2},
        "other_loss": {"loss": {"_target_": "torch.nn.L1Loss"}},
        "subset": {"validation__limit": 4},
        "closeness": scored_by("closeness", "max"),
        "same_name": scored_by("distance", "max"),
        "other_way": scored_by("distance", "min"),
        "no_validation": {"data__val": None},
    }
    alike = {
        "plain": {},
        "more_data": {"data__train__count": 12},
        "quick": {"validation__max_samples": 4, "lr": 0.1},
    }
    alike["stopped"] = {"validation__max_samples": 4, "lr": 0.2, "training__stop_at_step": 3}
    alike["young"] = {"lr": 0.3, "training__stop_at_step": 1}
    for name, keys in (others | alike).items():
        train(tmp_path / name, **keys)
    assert tables(tmp_path) == sorted([sorted(alike), *([name] for name in others)])
    lines = compare(".", plot=True).splitlines()
    headings = [line for line in lines if " on Datasets" in line]
    assert len(set(headings)) == 8
    assert max(map(len, lines[:-1])) <= 100


def test_another_loss_is_ranked_by_a_metric_that_both_have(tmp_path):
    for name in ("L1Loss", "MSELoss"):
        train(tmp_path / name, loss={"_target_": f"torch.nn.{name}"}, **scored_by("distance", "min"))
    assert tables(tmp_path) == [["L1Loss", "MSELoss"]]


def test_copies_links_and_reproductions_are_no_further_seeds(grid, copy):
    shutil.copytree(copy / "sweep" / "6", copy / "sweep" / "6" / "backup")
    train(copy / "again", 0.1, training__micro_batch_size=2)
    for name, target in {"loop": copy, "up": copy.parent, "link": copy / "sweep", "gone": copy / "x"}.items():
        (copy / "sweep" / "0" / name).symlink_to(target)
    (copy / "a_link").symlink_to(copy / "sweep")
    train(copy.parent / "neighbour", 0.5)
    records = runner.runs(copy, copy / "sweep" / "7", copy)
    assert column(records, "n") == [3, 3, 3]
    assert (records[0]["repeated"], records[0]["mean"]) == (2, statistics.fmean(grid[1][0.1]))
    listed = runner.runs(copy, group=False, where="seed:0")
    assert {each["run"]: each["training.micro_batch_size"] for each in listed}["again"] == 2
    (copy / "linked").symlink_to(copy.parent / "neighbour")
    assert "linked" in column(runner.runs(copy), "run")


def test_a_swept_machine_key_gets_a_line_for_each_value(tmp_path, compare):
    sweep = as_sweep(tmp_path / "sweep")
    for job in range(4):
        train(sweep / str(job), seed=job % 2, training__zero_stage=job // 2)
    assert sorted((each["training.zero_stage"], each["n"]) for each in runner.runs(sweep)) == [(0, 2), (1, 2)]
    assert "s/step" in compare(sweep).splitlines()[0]


def test_a_learning_rate_is_shown_beside_another_schedule(tmp_path, compare):
    train(tmp_path / "a", schedule={"_target_": "runner.optim.Cosine", "start_lr": 0.00123})
    train(tmp_path / "b", 0.456)
    header, *rows = compare("a", "b").splitlines()[:3]
    assert header.split()[:3] == ["schedule", "start_lr", "n"]
    assert sorted(row.split()[:2] for row in rows) == [["Constant", "0.456"], ["Cosine", "0.00123"]]


def test_options_get_a_column_unless_they_come_with_their_class(tmp_path, compare):
    train(tmp_path / "adam")
    train(tmp_path / "adamw", optimizer={"_target_": ADAMW})
    assert compare(".").split()[:2] == ["optimizer", "n"]
    train(tmp_path / "decay", optimizer={"_target_": ADAMW, "weight_decay": 0.5}, model__bias=False)
    assert {"model.bias", "optimizer", "weight_decay"} == set(compare(".").split()[:3])


def test_a_wide_table_folds_and_loses_no_value(tmp_path, compare):
    for number in (1, 2):
        options = {"adam_beta1": 0.81, "adam_beta2": 0.91, "eps": 1.1e-7, "weight_decay": 0.11}
        keys = {f"optimizer__{name}": value + number * value / 100 for name, value in options.items()}
        keys |= {"training__max_grad_norm": 7.5 + number, "training__nan_skips": 70 + number}
        train(tmp_path / f"a_run_with_a_long_name_{number}", 0.0123 * number, note="word " * 30, **keys)
    text = compare(".")
    assert max(map(len, text.splitlines())) <= 100
    assert all(value in text for value in ("0.8181", "0.9282", "1.111e-07", "0.1122", "8.5", "72", "0.0246"))


def test_amendments_are_differences(tmp_path):
    for seed in range(3):
        train(tmp_path / str(seed), seed=seed, training__stop_at_step=2)
    train(tmp_path / "0")
    train(tmp_path / "1", seed=1, resume__extend_to=6)
    train(tmp_path / "2", seed=2, resume__reset_optimizer=True)
    found = {r["run"]: (r["resume.extend_to"], r["resume.reset_optimizer"]) for r in runner.runs(tmp_path)}
    assert found == {"0": (None, None), "1": ("6 at step 2", None), "2": (None, "at step 2")}


@pytest.mark.slow
def test_other_code_is_another_line_and_is_never_imported(tmp_path):
    project.write_project(tmp_path)
    cli(*project.MINE, "run_dir=runs/old", cwd=tmp_path)
    cli(*project.MINE, "run_dir=runs/mixed", "seed=1", "training.stop_at_step=2", cwd=tmp_path)
    project.edit(tmp_path)
    cli("resume", "runs/mixed", "code=current", cwd=tmp_path)
    cli(*project.MINE, "-m", "hydra.sweep.dir=runs/new", "seed=2,3", cwd=tmp_path)
    (tmp_path / "conf" / "config.yaml").write_text("training: {steps: 1}\n")
    script = """
import sys, runner, runner.cli.main
runner.cli.main.main(["compare", "."])
records = runner.runs(".")
print(sorted(r["n"] for r in records), len({r["code"] for r in records}), {"torch", "mine"} & {*sys.modules})
"""
    text = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment(), text=True)
    assert text.splitlines()[-1] == "[1, 1, 2] 3 set()"
    assert "The code differs in mine/layers.py." in text and "4 runs: 4 finished." in text


@pytest.mark.slow
def test_data_or_weights_that_changed_under_one_path_are_differences(tmp_path):
    for seed in range(2):
        shutil.rmtree(tmp_path / "pretrained", ignore_errors=True)
        train(tmp_path / "pretrained", seed=seed)
        train(tmp_path / "tuned" / str(seed), seed=seed, init_from=str(tmp_path / "pretrained"))
        train(tmp_path / "plain" / str(seed), seed=seed)
    assert len(set(column(runner.runs(tmp_path / "tuned"), "init_from fingerprint"))) == 2
    file = tmp_path / "plain" / "1" / "provenance.json"
    edit_json(file, data=json.loads(file.read_text())["data"] | {"train": "rewritten"})
    assert len(set(column(runner.runs(tmp_path / "plain"), "data fingerprint"))) == 2


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_further_seed_is_averaged_over_only_if_it_follows_the_seed(tmp_path, split):
    for name, lr in (("a", 0.01), ("b", 0.1)):
        for seed in range(2):
            train(tmp_path / f"{name}{seed}", lr, seed=seed, **{f"data__{split}__seed": 10 + seed})
    assert [(each["table"], each["n"]) for each in runner.runs(tmp_path)] == [(1, 2), (1, 2)]
    train(tmp_path / "a2", **{f"data__{split}__seed": 12})
    assert column(runner.runs(*tmp_path.glob("a*")), "n") == [1, 1, 1]


def test_several_tasks_are_ranked_by_their_mean(tmp_path, compare):
    tasks = {"one": {"probability": 1}, "two": {"probability": 1}}
    values = [train(tmp_path / str(lr), lr, tasks=tasks) for lr in (0.01, 0.1)]
    first, _ = runner.runs(tmp_path)
    assert first["mean"] == min(values) == (first["val/one/loss"] + first["val/two/loss"]) / 2
    assert "The mean of one/loss, two/loss: lower is better." in compare(".")
    assert mean_curves([read_record(StoredRun(first["path"]))], "step")[1].mean[-1] == first["mean"]


def test_released_runs_are_read_and_follow_their_best_score(tmp_path, compare):
    assert "stopped at step 5" in compare(ROOT / "tests/store/runs/1", plot=True)
    for name, rmse in (("low", 0.1), ("high", 0.2)):
        run = shutil.copytree(ROOT / "tests/store/formats/1", tmp_path / name)
        edit_json(run / "summary.json", status="finished", objective=rmse, val={"rel_l2": rmse, "rmse": rmse})
    assert column(runner.runs(tmp_path, group=False), "run") == ["low", "high"]
    for file in tmp_path.glob("*/config.yaml"):
        config = yaml.safe_load(file.read_text())
        file.write_text(yaml.safe_dump(config | {"best": config["best"] | {"score": "rmse", "mode": "max"}}))
    records = runner.runs(tmp_path, group=False)
    assert [(each["run"], each["objective"]) for each in records] == [("high", "rmse"), ("low", "rmse")]


def test_damaged_runs_are_named_and_the_others_are_ranked(copy, compare):
    sweep = copy / "sweep"
    (sweep / "0" / "config.yaml").write_text("{")
    (sweep / "1" / "summary.json").write_text('{"format": 2, "sta')
    edit_json(sweep / "2" / "summary.json", val=[1])
    (sweep / "3" / "provenance.json").write_text("")
    with (sweep / "6" / "metrics.jsonl").open("a") as log:
        log.write('\0\0\n{"step": "x", "split": "train", "loss": 1}\n{"step": 5, "spl')
    (sweep / "4" / "wandb" / "files").mkdir(parents=True)
    shutil.copy(sweep / "4" / "config.yaml", sweep / "4" / "wandb" / "files")
    assert len(runs_in(sweep)) == 9
    records = runner.runs(copy)
    assert column(records, "n") == [3, 3, 0, 0, 0]
    assert column(records, "status")[2:] == ["damaged"] * 3
    assert compare(copy, "x=seconds", plot=True).count("Left out: sweep/") == 3


@pytest.mark.parametrize(
    ("conditions", "count"),
    [
        (["where=optimizer:Adam"], 9),
        (["where=optimizer:adam", "where=seed:1", "where=start_lr:1e-2"], 1),
        (["where=[schedule.start_lr:0.1,start_lr:0.001,status:finished]"], 6),
        (["where={seed:[0,2],tensorboard:false,max_grad_norm:null}"], 6),
        ([f"where=[optimizer:{ADAM},tensorboard:false,max_grad_norm:null]"], 9),
    ],
)
def test_where(grid, compare, conditions, count):
    assert len(json.loads(compare(grid[0], "group=false", "format=json", *conditions))) == count


@pytest.mark.parametrize(
    ("argument", "cure"),
    [
        ("where=optimiser:Adam", "Did you mean optimizer"),
        ("where=optimizer:Ada", f"one of: {ADAM}"),
        ("where=every_steps:1", "logging.every_steps"),
        ("where=Adam", "KEY:VALUE"),
        ("top=0", "smallest valid value is 1"),
        ("format=xlsx", "csv"),
        ("x=time", "seconds"),
        ("nowhere", "does not exist"),
        ("plot=nowhere/a.png", "Choose another"),
    ],
)
def test_a_mistake_names_its_cure(grid, compare, argument, cure):
    told = compare(grid[0], argument, status=2, plot=True)
    assert cure in told and len(told.splitlines()) < 4


def test_a_users_text_is_no_formula_escape_code_or_secret(tmp_path, compare):
    train(tmp_path / "=cmd\x1b[2J", note="=1+1;@SUM(A1)\x1b]0;title\x07\n\x9b", tags=["-2", "$x^$"])
    train(tmp_path / "+b", 0.1)
    file = tmp_path / "+b" / "config.yaml"
    config = yaml.safe_load(file.read_text())
    config["data"]["train"] |= {
        "url": "https://me:hunter22@example.org/a",
        "password": "hunter23",
        "top": float("inf"),
    }
    file.write_text(yaml.safe_dump(config))
    for form in ("table", "json", "csv"):
        text = compare(".", f"format={form}", plot=form == "table")
        assert text.replace("\n", "").isprintable() and "hunter2" not in text and "example.org" in text
    rows = {row["run"]: row for row in csv.DictReader(io.StringIO(text))}
    assert set(rows) == {"'+b", r"'=cmd\x1b[2J"}
    assert rows[r"'=cmd\x1b[2J"]["note"].startswith("'=1+1;'@SUM")
    assert "hunter2" not in compare(".", "where=password:wrong", status=2)


@pytest.mark.slow
def test_later_commands_change_tags_and_note(tmp_path):
    def labels():
        (record,) = runner.runs(tmp_path / "run")
        return record["tags"], record["note"]

    train(tmp_path / "run", tags=["a"], training__stop_at_step=1)
    cli("resume", "run", "note=Tried once", "training.stop_at_step=2", cwd=tmp_path)
    assert labels() == (["a"], "Tried once")
    train(tmp_path / "run")
    assert labels() == (["a"], "Tried once")
    train(tmp_path / "run", tags=["b", "c"])
    train(tmp_path / "other", 0.1, tags=["bc"])
    assert labels() == (["b", "c"], "Tried once")
    for where in ("tags:b", "note:tried"):
        assert column(runner.runs(tmp_path, where=where), "run") == ["run"]
    cli("resume", "run", "tags=[]", cwd=tmp_path)
    assert labels() == ([], "Tried once")


@pytest.mark.slow
def test_a_released_run_takes_a_note_and_keeps_its_values(tmp_path):
    run = StoredRun(shutil.copytree(ROOT / "tests/store/runs/1/darcy", tmp_path / "run"))
    before = run.config
    cli("resume", "run", "note=old", "training.stop_at_step=6", cwd=tmp_path)
    cli("resume", "run", cwd=tmp_path)
    assert run.is_finished and run.config == before | {"note": "old"}


@pytest.mark.slow
def test_the_picture_has_the_best_eight_lines_and_its_legend_outside(copy, compare, figures):
    for number in range(7):
        train(
            copy / f"more_{number}",
            0.002 * (number + 1),
            optimizer__weight_decay=0.001 * number,
            optimizer__eps=1e-8 * (number + 1),
        )
    compare(copy, plot=True)
    (figure,), records = figures, runner.runs(copy)
    figure.draw_without_rendering()
    box = figure.axes[1].get_legend().get_window_extent()
    assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
    assert not any(box.overlaps(axes.bbox) for axes in figure.axes)
    ends = [line.get_ydata()[-1] for line in figure.axes[1].lines]
    assert len(records) == 10 and ends == pytest.approx(column(records, "mean")[:8])
    assert len(figure.axes[1].collections) == sum(each["n"] > 1 for each in records[:8])


def test_curves_average_over_the_steps_that_all_seeds_have(tmp_path):
    train(tmp_path / "a")
    train(tmp_path / "b", seed=1, logging__every_steps=2)
    runs = [read_record(StoredRun(tmp_path / name)) for name in "ab"]
    loss, val = mean_curves(runs, "samples")
    assert (loss.x.tolist(), val.x.tolist()) == ([8, 12, 16], [8, 16])
    objectives = [run.objective for run in runs]
    assert (val.mean[-1], val.deviation[-1]) == pytest.approx(
        (np.mean(objectives), statistics.stdev(objectives))
    )


def test_seconds_count_on_across_a_resume_without_its_pause(tmp_path):
    keys = {"training__steps": 40, "logging__every_steps": 10}
    train(tmp_path, training__stop_at_step=19, **keys)
    train(tmp_path, **keys)
    run = StoredRun(tmp_path)
    # The entry of step 20 has timed one step only, which was a warm-up.
    rows = [row | {"time/step_ms": 5000 if row["step"] == 20 else 100} for row in run.rows]
    run.metrics_file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    loss, val = mean_curves([read_record(run)], "seconds")
    assert loss.x.tolist() == pytest.approx([1, 6.9, 7.9, 8.9])
    assert val.x[-1] == loss.x[-1]


@pytest.mark.slow
def test_a_fork_is_a_line_of_its_own_and_branches_off_its_parents_curve(tmp_path, compare, figures):
    for seed in range(2):
        train(tmp_path / f"trunk{seed}", seed=seed, checkpoint__every_steps=2)
        assert main(["fork", f"trunk{seed}", "step=2", "cooldown=3", f"run_dir=cool{seed}"]) == 0
    assert main(["fork", "trunk0", "step=2", "run_dir=same"]) == 0
    records = runner.runs(tmp_path)
    assert sorted(column(records, "runs")) == [["cool0", "cool1"], ["same"], ["trunk0", "trunk1"]]
    assert set(column(records, "table")) == {1}
    assert "fork.cooldown" in compare(".", plot=True).split()
    curves = {
        each["runs"][0]: line.get_xydata()
        for each, line in zip(records, figures[0].axes[0].lines, strict=True)
    }
    assert curves["cool0"][:, 0].tolist() == [2, 3, 4, 5]
    assert curves["cool0"][0].tolist() == curves["trunk0"][1].tolist()
    compare("cool0", "x=seconds", plot=True)
    assert len(figures[1].axes[0].lines[0].get_xdata()) == 5


def test_keys_are_of_the_kind_that_a_resume_takes_them_for():
    for run in runs_in(ROOT / "tests/store/runs/1"):
        config = check_config(run.config).as_dict()
        config["best"]["patience"] = 2
        expected = {key.removesuffix("._target_") for key in experiment_values(config)}
        assert config_keys(config)[0].keys() == expected


def test_a_run_with_patience_stands_for_its_best_model(tmp_path):
    keys = scored_by("distance", "max") | {"training__steps": 20, "best__patience": 2}
    train(tmp_path, 0.05, **keys)
    (record,), summary = runner.runs(tmp_path), StoredRun(tmp_path).summary
    assert record["mean"] == record["val/score"] == summary["best_val"]["score"] > summary["val"]["score"]


@pytest.mark.slow
def test_the_jobs_that_halving_drops_are_counted_and_show_the_value_of_their_rung(tmp_path, compare):
    keys = ["schedule.start_lr=1e-4,1e-3,1e-2", "training.steps=45", "sweep.halving=3"]
    cli("-m", *project.MINE, *keys, "hydra.sweep.dir=sweep", cwd=project.write_project(tmp_path))
    assert [(each["n"], each["dropped"]) for each in runner.runs("sweep")] == [(1, 0), (0, 1), (0, 1)]
    assert "3 runs: 1 finished, 2 dropped by halving." in compare("sweep")
    summary = StoredRun(tmp_path / "sweep" / "1").summary
    assert (summary["objective_step"], summary["step"]) == (4, 5)
    assert f"{summary['rungs']['5']:.4g} at step 5" in " ".join(compare("sweep").split())


def test_an_added_callback_is_a_column_and_an_unset_key_is_none(tmp_path):
    train(tmp_path / "a")
    train(tmp_path / "b", training__callbacks=[{"_target_": "tests.support.forks.Counter"}])
    train(tmp_path / "c", best__patience=2)
    keys = {key for key in runner.runs(tmp_path)[0] if "." in key}
    assert keys == {"training.callbacks.0", "best.patience"}


SCORED = """
import torch

POWER = 1

class Net(torch.nn.Linear):
    pass

def _gap(output, target):
    return (output - target).abs() ** POWER

def error(output, target):
    return _gap(output, target).sum(1)
"""


@pytest.mark.slow
def test_an_edited_metric_is_another_objective_but_an_edit_beside_it_is_not(tmp_path):
    project.write_project(tmp_path)
    keys = ["metrics={error:{_target_:scored.error,_partial_:true}}", "best.score=error", "best.mode=min"]
    texts = {
        "before": SCORED,
        "beside": SCORED.replace("pass", "gain = 2").replace("sum(1)", "sum(1)  # Of each sample."),
        "constant": SCORED.replace("= 1", "= 2"),
        "helper": SCORED.replace("abs", "exp"),
    }
    for name, text in texts.items():
        (tmp_path / "scored.py").write_text(text)
        cli(*project.MINE, *keys, f"run_dir=runs/{name}", cwd=tmp_path)
    assert tables(tmp_path / "runs") == [["before", "beside"], ["constant"], ["helper"]]
