import json

import pytest
import torch

import runner
from tests.support.parts import Points, own
from tests.support.runs import (
    QUIET,
    TINY_DARCY,
    assert_same_bits,
    cli,
    compose,
    environment,
    rows,
    summary,
    train,
    train_all,
    weights,
)

EVERYTHING = [
    *("diagnostics.norms=true", "diagnostics.timers=2", "diagnostics.cost=true", "diagnostics.system=true"),
    *("diagnostics.samples=true", "diagnostics.profile_steps=[1,3]", "diagnostics.profile_memory=true"),
    *("training.gc_every_steps=3", "training.empty_cache_every_steps=2", "logging.tensorboard=true"),
]


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_every_diagnostic_together_changes_no_bit(tmp_path, processes):
    keys = [*TINY_DARCY, "model.dropout=0.1", "training.zero_stage=3"]
    configs = [compose(tmp_path / "off", *keys), compose(tmp_path / "on", *keys, *EVERYTHING)]
    train_all(configs, processes) if processes > 1 else list(map(runner.run, configs))
    assert (tmp_path / "on" / "model.safetensors").read_bytes() == (
        tmp_path / "off" / "model.safetensors"
    ).read_bytes()
    row = lines(tmp_path / "on" / "metrics.jsonl")[0]
    wanted = [
        "time/data_ms",
        "time/backward_ms",
        "time/optimizer_ms",
        "speed/flops_per_second",
        "system/ram_mb",
    ]
    assert all(row[name] > 0 for name in [*wanted, "grad_norm/network.blocks.1", "weight_norm"])
    assert ("time/step_ms_min" in row) == (processes > 1)
    assert len(list((tmp_path / "on" / "profile").glob("rank_*.json"))) == processes
    assert "Largest gradients: network." in (tmp_path / "on" / "run.log").read_text()


def test_norms_zeros_samples_and_flops_are_the_true_ones(tmp_path):
    keys = ["training.precision=fp64", "training.batch_size=5", "logging.every_steps=1"]
    runner.run(own(compose(tmp_path / "start", *keys, "training.steps=0")))
    runner.run(own(compose(tmp_path / "run", *keys, "training.steps=1", *EVERYTHING[:5])))
    model, data = runner.load(tmp_path / "start", trust=True), Points(11)
    ids = lines(tmp_path / "run" / "samples.jsonl")[0]["ids"]
    torch.nn.functional.mse_loss(model(data.x[ids]), data.y[ids]).backward()
    row, norm = lines(tmp_path / "run" / "metrics.jsonl")[0], torch.nn.utils.get_total_norm
    assert row["grad_norm/4"] == pytest.approx(norm([p.grad for p in model[4].parameters()]).item())
    assert row["weight_norm"] == pytest.approx(norm(model.parameters()).item())
    assert row["grad_zeros"] == 0
    # Both layers forward and for their weights' gradients; only the second for its input's.
    assert row["speed/flops_per_second"] / row["speed/samples_per_second"] == pytest.approx(
        2 * (2 * 21 + 3 * 14)
    )


def test_a_callback_and_the_sample_record_resume_exactly(tmp_path):
    def config(name, *keys):
        callbacks = "training.callbacks=[{_target_:tests.support.parts.Clamp}]"
        return own(compose(tmp_path / name, callbacks, "training.steps=6", "diagnostics.samples=true", *keys))

    for each in (config("unbroken"), config("resumed", "training.stop_at_step=3"), config("resumed")):
        runner.run(each)
    assert_same_bits(tmp_path / "resumed", tmp_path / "unbroken")
    assert lines(tmp_path / "resumed" / "samples.jsonl") == lines(tmp_path / "unbroken" / "samples.jsonl")
    assert weights(tmp_path / "resumed")["0.weight"].abs().max() == pytest.approx(0.5 / 6)
    assert "bound" in rows(tmp_path / "resumed")[-2]


def test_a_non_finite_step_may_be_skipped_and_is_counted(tmp_path):
    runner.run(
        own(
            compose(tmp_path, "training.nan_skips=2", "training.steps=9", "training.batch_size=4"), poisoned=3
        )
    )
    row = rows(tmp_path)[-2]
    assert (row["nan_steps"], row["skipped_steps"], summary(tmp_path)["status"]) == (3, 3, "finished")
    assert "is skipped. Its samples:" in (tmp_path / "run.log").read_text()


@pytest.mark.slow
def test_weights_and_biases_offline(tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    homes = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    cli(
        *TINY_DARCY,
        *QUIET,
        "run_dir=run",
        *("logging.wandb_project=test", "logging.wandb_entity=our_team", "logging.wandb_name=first_try"),
        *("logging.wandb_id=abc123", "logging.plots=true", "tags=[for_paper]", "note=my_words"),
        cwd=tmp_path,
        env=environment(**offline, **homes),
    )
    (record,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    assert all(text in record.read_bytes() for text in (b"val/rel_l2", b"our_team", b"first_try"))
    assert all(text in record.read_bytes() for text in (b"final/objective", b"for_paper", b"my_words"))
    assert record.name == "run-abc123.wandb" and list(
        record.parent.glob("files/media/images/plots/fields*.png")
    )


@pytest.mark.slow
@pytest.mark.xfail(
    torch.__version__ < "2.12",
    raises=RuntimeError,
    reason="torch 2.11 cannot compile fp64 attention on a CPU",
)
def test_compiled_training_follows_eager(tmp_path):
    keys = [*TINY_DARCY, "training.precision=fp64", "model.n_layers=1", "data.num_train=10", "data.num_val=5"]
    train(tmp_path / "eager", *keys)
    train(tmp_path / "compiled", *keys, "training.compile=true")
    torch.testing.assert_close(weights(tmp_path / "compiled"), weights(tmp_path / "eager"), atol=1e-8, rtol=0)
