"""Several tasks over one descriptor."""

import json

import numpy as np
import pytest
import torch
import yaml

import runner
from runner.base.errors import InputError
from runner.domains.atomistic import convert_deepmd
from tests.domains.atomistic.harness import random_frame, write_system
from tests.support.folders import real_data
from tests.support.runs import assert_same_bits, assert_same_result, cli, compose, train, train_all

MODEL = ["experiment=potential", "model=dpa1_v2", "model.neuron=[4,8]", "model.attn=4", "model.attn_layer=1"]
EVERYTHING = ["descriptor", "fitting.nets", "fitting.inputs"]


def several(folder, tasks, *keys, shared=EVERYTHING):
    """`tasks` gives each task's data and probability."""
    config = compose(folder, *MODEL, "model.fitting.dim_case_embd=3", *keys)
    del config["data"]
    target = {"_target_": "runner.domains.atomistic.Atoms"}
    tasks = {
        name: {"data": target | {"train": str(data), "val": str(data)}, "probability": chance}
        for name, (data, chance) in tasks.items()
    }
    return config | {"tasks": tasks, "shared": shared}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    write_system(root / "wet", [random_frame(seed, 9, fparam=1) for seed in range(4)])
    write_system(root / "dry", [random_frame(seed, 4, fparam=1) for seed in range(4, 7)], ["N", "C", "O"])
    return {"wet": (root / "wet", 0.75), "dry": (root / "dry", 0.25)}


@pytest.mark.slow
def test_shared_statistics_are_merged_and_the_bias_is_each_tasks_own(tasks, tmp_path):
    keys = ["training.steps=0", "training.precision=fp64"]
    runner.run(several(tmp_path / "both", tasks, *keys))
    wet, dry = (runner.load(tmp_path / "both", branch=name) for name in tasks)
    assert wet.type_map == dry.type_map == ["O", "H", "C", "N"]
    assert (dry.fitting.case_code.tolist(), wet.fitting.case_code.tolist()) == ([1, 0, 0], [0, 1, 0])
    assert (dry.fitting.observed.tolist(), wet.fitting.observed.tolist()) == ([1, 0, 1, 1], [1, 1, 1, 0])

    def alone(name, data):
        train(tmp_path / name, *MODEL, "data=atoms", f"data.train={data}", "model.type_map=[O,H,C,N]", *keys)
        return runner.load(tmp_path / name)

    pooled = alone("pooled", tasks["wet"][0].parent)
    assert dry.options.sel == pooled.options.sel
    torch.testing.assert_close(*(each.descriptor.environment.state_dict() for each in (dry, pooled)))
    torch.testing.assert_close(dry.fitting.bias, alone("dry", tasks["dry"][0]).fitting.bias)

    values = np.concatenate([np.load(data / "set.000/fparam.npy")[:, 0] for data, _ in tasks.values()])
    weights = [0.75] * 4 + [0.25] * 3
    assert dry.fitting.inputs["fparam"].mean.item() == pytest.approx(np.average(values, weights=weights))
    assert dry.fitting.inputs["fparam"].std.item() ** 2 == pytest.approx(
        np.cov(values, aweights=weights, ddof=0)
    )


def test_a_task_that_never_trains_keeps_its_learning_curve(tasks, tmp_path):
    rare = {"wet": (tasks["wet"][0], 0.999), "dry": (tasks["dry"][0], 0.001)}
    runner.run(
        several(tmp_path, rare, "training.steps=4", "logging.every_steps=2", "validation.every_steps=2")
    )
    wet, dry = (np.genfromtxt(tmp_path / "logs" / name / "lcurve.out", names=True) for name in rare)
    assert dry["step"].tolist() == [2, 4]
    assert np.isnan(dry["rmse_f_trn"]).all()
    assert np.isfinite([dry["rmse_val"], dry["rmse_f_val"], wet["rmse_f_trn"]]).all()


@pytest.mark.slow
def test_an_added_task_gets_an_unused_code_and_the_old_one_goes_on(tasks, tmp_path):
    before = runner.run(several(tmp_path / "before", tasks, "training.steps=2"))["val"]
    added = write_system(tmp_path / "added", [random_frame(9, 16, fparam=1)], ["S", "O", "H"])
    start = ["training.steps=0", f"init_from={tmp_path}/before", "init.bias=keep"]
    after = runner.run(several(tmp_path / "after", {"added": (added, 1), "wet": tasks["wet"]}, *start))["val"]
    assert runner.load(tmp_path / "after", branch="added").fitting.case_code.tolist() == [0, 0, 1]
    for score in ("wet/rmse_e", "wet/rmse_f"):
        assert after[score] == pytest.approx(before[score], rel=1e-5)
    with pytest.raises(InputError, match="Valid: wet, dry"):
        train(tmp_path / "single", *MODEL, *start, "init.branch=wte")


def test_mistakes(tasks, tmp_path):
    for shared, message in ((["fitting"], "own output bias"), (["fitting.nets"], "add fitting.inputs")):
        with pytest.raises(InputError, match=message):
            runner.run(several(tmp_path, tasks, shared=shared))
    with pytest.raises(InputError, match="dim_case_embd=1"):
        runner.run(several(tmp_path, tasks, "model.fitting.dim_case_embd=1"))
    config = several(tmp_path, tasks)
    config["tasks"]["dry"]["model"] = {"rcut": 4.0}
    with pytest.raises(InputError, match=r"tasks\.dry\.model\.rcut=4\.0: task wet has 4\.5"):
        runner.run(config)


def test_the_shipped_experiment_validates_both_tasks(tmp_path):
    small = [
        f"tasks.{t}.data.{key}" for t in ("noble", "light") for key in ("num_train=6", "num_val=1", "cells=1")
    ]
    scores = train(tmp_path, "experiment=potential_multitask", "training.steps=2", *small)["val"]
    assert {"noble/rmse_f", "light/baseline/rmse_f"} <= scores.keys()


@pytest.mark.slow
def test_a_converted_input_trains(tasks, tmp_path):
    own = {"type_map": "names", "descriptor": "trunk", "fitting_net": "head"}
    parts = {
        "names": ["O", "H", "C", "N"],
        "trunk": {"type": "se_atten_v2", "rcut": 3.0, "neuron": [4], "attn": 4, "trainable": False},
        "head": {"neuron": [4], "dim_case_embd": 2},
    }
    data = {
        name: {"training_data": {"systems": str(path), "batch_size": 2}} for name, (path, _) in tasks.items()
    }
    deepmd = {
        "model": {"shared_dict": parts, "model_dict": {"wet": own, "dry": own}},
        "loss_dict": {"wet": {"type": "ener"}, "dry": {"type": "ener", "start_pref_e": 3}},
        "training": {"data_dict": data, "num_epoch_dict": {"wet": 1, "dry": 2}},
    }
    (tmp_path / "input.json").write_text(json.dumps(deepmd))
    assert convert_deepmd(tmp_path / "input.json")[1] == []
    cli("convert", "input.json", cwd=tmp_path)
    cli("--config-dir", "conf", "experiment=input", "run_dir=run", cwd=tmp_path)
    assert json.loads((tmp_path / "run/summary.json").read_text())["step"] == 6
    config = yaml.safe_load((tmp_path / "conf/experiment/input.yaml").read_text())
    assert {"override /model": "dpa1"} in config["defaults"]
    assert config["tasks"]["dry"]["loss"]["start_pref_e"] == 3
    model = runner.load(tmp_path / "run")
    assert model.tasks["wet"].fitting.nets is model.tasks["dry"].fitting.nets
    assert model.tasks["dry"].options.tebd_input_mode == "strip"


@pytest.mark.slow
def test_ranks_equal_one_process_and_resume_with_average_and_ranking(tasks, tmp_path):
    def config(name, *more):
        kept = ["training.ema_decay=0.7", "best.keep=2", "validation.every_steps=2", "logging.every_steps=2"]
        kept += ["model.rcut=3.5", "model.training_range=false"]  # This skips the costly final curves.
        return several(tmp_path / name, tasks, "training.steps=6", "training.precision=fp64", *kept, *more)

    starts = [("whole",), ("resumed", "training.stop_at_step=3"), ("resumed",)]
    stages = (0, 3)  # tests/engine/test_multitask.py has every stage. Only stage 3 treats force models apart.
    train_all(
        [config(f"{n}{s}", f"training.zero_stage={s}", *more) for s in stages for n, *more in starts], 2
    )
    runner.run(config("alone"))
    for stage in stages:
        whole, resumed = tmp_path / f"whole{stage}", tmp_path / f"resumed{stage}"
        assert_same_result(whole, tmp_path / "alone")
        assert_same_bits(resumed, whole)
        for pattern in ("best/*", "best_ema/*", "model_ema.safetensors"):
            files = [{path.name: path.read_bytes() for path in run.glob(pattern)} for run in (resumed, whole)]
            assert files[0] == files[1] != {}


@pytest.mark.slow
def test_water_and_molecules_are_both_learnt_and_help_other_water(tmp_path):
    root = real_data("deepmd")
    keys = [
        "model.neuron=[8,16]",
        "model.attn_layer=0",
        "training.batch_size=1",
        "validation.every_steps=1000",
    ]
    keys += ["schedule.start_lr=1e-2", "schedule.stop_lr=1e-3"]
    both = {"water": (root / "water/data_0", 0.5), "molecules": (root / "nopbc", 0.5)}
    config = several(tmp_path / "both", both, *keys, "training.steps=600", shared=["descriptor"])
    config["tasks"]["water"]["data"]["val"] = str(root / "water/data_3")
    config["tasks"]["molecules"]["batch_size"] = 16
    scores = runner.run(config)["val"]
    for name in both:
        assert scores[f"{name}/rmse_f"] < 0.9 * scores[f"{name}/baseline/rmse_f"]

    keys += [
        "data=atoms",
        f"data.train={root}/water_virial",
        f"data.val={root}/water_virial",
        "training.steps=40",
    ]
    start = [f"init_from={tmp_path}/both", "init.branch=water", "init.architecture=true"]
    tuned, fresh = (train(tmp_path / n, *MODEL, *keys, *more)["val"] for n, more in (("a", start), ("b", [])))
    assert tuned["rmse_f"] < fresh["rmse_f"]
