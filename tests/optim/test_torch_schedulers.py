"""torch's schedulers give a plain loop's weights, and no schedule overwrites a momentum that was given."""

import pytest
import torch
import yaml
from torch.optim import lr_scheduler as schedulers

import runner
from tests.engine.test_updates import bare_loop
from tests.support import optimizers
from tests.support.parts import own
from tests.support.runs import TINY_DARCY, assert_same_bits, cli, compose, rows, weights

KEYS = ["training.steps=6", "training.batch_size=5", "training.precision=fp64", "training.max_grad_norm=null"]
ADAM = {"_target_": "torch.optim.AdamW"}


def recipe(name, **arguments):
    module = optimizers if hasattr(optimizers, name) else schedulers
    return {"_target_": f"{module.__name__}.{name}", **arguments}


def config(folder, schedule, *keys, optimizer=ADAM):
    parts = {"schedule": {"start_lr": 0.08} | schedule, "optimizer": optimizer}
    return own(compose(folder, *KEYS, "logging.every_steps=1", *keys)) | parts


def assert_equals_a_bare_loop(folder, job, make_optimizer, make_scheduler):
    made, rates = [], []

    def make(model):
        made.append(make_scheduler(optimizer := make_optimizer(model)))
        return optimizer

    def before_step(model, optimizer, step):
        if step:
            made[0].step()
        rates.append(optimizer.param_groups[-1]["lr"])

    expected, _ = bare_loop(folder / "start", job, make, before_step)
    torch.testing.assert_close(weights(folder / "run"), expected, atol=1e-12, rtol=0)
    logged = [row["lr"] for row in rows(folder / "run") if row["split"] == "train"]
    assert logged == pytest.approx(rates, rel=1e-14)


CASES = {
    "step": (recipe("StepLR", step_size=2, gamma=0.5), lambda o: schedulers.StepLR(o, 2, 0.5)),
    "cosine": (recipe("CosineAnnealingLR"), lambda o: schedulers.CosineAnnealingLR(o, 6)),
    "one cycle": (recipe("OneCycleLR"), lambda o: schedulers.OneCycleLR(o, 0.08, 6)),
    "own peak": (
        recipe("OneCycleLR", max_lr=0.2, total_steps=9),
        lambda o: schedulers.OneCycleLR(o, 0.2, 9),
    ),
    "cyclic": (
        recipe("CyclicLR", max_lr=0.2, step_size_up=2),
        lambda o: schedulers.CyclicLR(o, 0.08, 0.2, 2),
    ),
    "lambda": (
        recipe("LambdaLR", lr_lambda=recipe("reciprocal", _partial_=True)),
        lambda o: schedulers.LambdaLR(o, optimizers.reciprocal),
    ),
    "sequential": (
        recipe(
            "SequentialLR",
            schedulers=[recipe("LinearLR", total_iters=2), recipe("ExponentialLR", gamma=0.7)],
            milestones=[2],
        ),
        lambda o: schedulers.SequentialLR(
            o, [schedulers.LinearLR(o, total_iters=2), schedulers.ExponentialLR(o, 0.7)], [2]
        ),
    ),
    "subclass": (recipe("Halving", every=2), lambda o: optimizers.Halving(o, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_a_stopped_run_equals_a_bare_loop(tmp_path, name):
    schedule, make_scheduler = CASES[name]
    runner.run(config(tmp_path / "run", schedule, "training.stop_at_step=3"))
    runner.run(job := config(tmp_path / "run", schedule))
    assert_equals_a_bare_loop(
        tmp_path, job, lambda m: torch.optim.AdamW(m.parameters(), 0.08), make_scheduler
    )


def test_groups_scale_the_rate_or_have_their_own_scheduler(tmp_path):
    job = config(tmp_path / "run", CASES["step"][0])
    own_schedule = recipe("StepLR", start_lr=0.01, step_size=2, gamma=0.5)
    job["training"]["parameter_groups"] = [
        {"match": "4.bias", "lr_scale": 3},
        {"match": "4.weight", "schedule": own_schedule},
    ]
    runner.run(job)

    def make(model):
        groups = [{"params": model[4].bias, "lr": 0.24}, {"params": model[4].weight, "lr": 0.01}]
        return torch.optim.AdamW([*groups, {"params": model[0].parameters()}], 0.08)

    assert_equals_a_bare_loop(tmp_path, job, make, CASES["step"][1])


@pytest.mark.parametrize("schedule", [{"_target_": "runner.optim.OneCycle"}, recipe("OneCycleLR")], ids=str)
@pytest.mark.parametrize(("name", "given"), [("RAdam", {"betas": [0.5, 0.9]}), ("SGD", {"momentum": 0.5})])
def test_one_cycle_keeps_a_given_momentum(tmp_path, schedule, name, given):
    job = config(tmp_path / "run", schedule, optimizer={"_target_": f"torch.optim.{name}", **given})
    runner.run(job)
    assert_equals_a_bare_loop(
        tmp_path,
        job,
        lambda model: getattr(torch.optim, name)(model.parameters(), **given),
        lambda optimizer: schedulers.OneCycleLR(optimizer, 0.08, 6, cycle_momentum=False),
    )


@pytest.mark.slow
def test_a_run_of_format_1_goes_on_cycling(tmp_path):
    def job(name, *keys):
        schedule = {"_target_": "runner.optim.OneCycle", "cycle_momentum": "always"}
        return config(tmp_path / name, schedule, *keys, optimizer=ADAM | {"betas": [0.5, 0.9]})

    runner.run(job("run"))
    assert_equals_a_bare_loop(
        tmp_path,
        job("run"),
        lambda model: torch.optim.AdamW(model.parameters(), betas=(0.5, 0.9)),
        lambda optimizer: schedulers.OneCycleLR(optimizer, 0.08, 6),
    )
    runner.run(job("old", "training.stop_at_step=3"))
    stored = yaml.safe_load((tmp_path / "old/config.yaml").read_text().replace("always", "true"))
    (tmp_path / "old/config.yaml").write_text(yaml.safe_dump(stored | {"format": 1}))
    cli("resume", "old", cwd=tmp_path)
    torch.testing.assert_close(weights(tmp_path / "old"), weights(tmp_path / "run"), atol=0, rtol=0)


@pytest.mark.slow
def test_the_command_line_takes_a_target_or_a_file(tmp_path):
    (tmp_path / "conf/schedule").mkdir(parents=True)
    (tmp_path / "conf/schedule/step.yaml").write_text(yaml.safe_dump(CASES["step"][0]))
    keys = [*TINY_DARCY, "logging.plots=false", "logging.tensorboard=false", "schedule.start_lr=0.08"]
    cli("--config-dir", "conf", *keys, "schedule=step", "run_dir=file", cwd=tmp_path)
    keys += [
        "schedule._target_=torch.optim.lr_scheduler.StepLR",
        "+schedule.step_size=2",
        "+schedule.gamma=0.5",
    ]
    cli(*keys, "run_dir=line", "training.stop_at_step=3", cwd=tmp_path)
    cli("resume", "line", cwd=tmp_path)
    assert [row["lr"] for row in rows(tmp_path / "line") if "lr" in row] == [0.08, 0.04, 0.02]
    assert_same_bits(tmp_path / "line", tmp_path / "file")
    assert "warmup_ratio" in cli(*keys, "schedule.warmup_ratio=0.5", cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("schedule", "keys", "message"),
    [
        (recipe("ReduceLROnPlateau"), [], "follows a validation metric.*MultiStepLR"),
        (recipe("OneCycleLR", total_steps=3), [], "fails in a run of 6 steps"),
        (recipe("OneCycleLR", max_lr=[0.1, 0.2]), [], "training.parameter_groups"),
        (recipe("StepLR"), [], "step_size"),
        (recipe("StepLR", step_size=1, gama=0.5), [], "schedule.gama"),
        (recipe("Unseeded"), [], "Seed its random draws"),
        (recipe("StepLR", step_size=1), ["training.clock=samples"], "count updates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_before_training(tmp_path, schedule, keys, message):
    with pytest.raises(runner.InputError, match=message):
        runner.run(config(tmp_path / "run", schedule, *keys))
    assert not (tmp_path / "run").exists()
