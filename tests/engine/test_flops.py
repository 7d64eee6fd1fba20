"""The logged FLOPs are those of the real steps, at any layout, and through resumes and forks."""

import gc
import json

import pytest
import torch
from torch import nn

import runner
from runner.base.signals import SignalWatch
from runner.config.check import check_config
from runner.config.training import Training
from runner.engine.cost import Cost, PassCounter
from runner.experiment.launcher import Launcher
from runner.parallel.peaks import peak_flops
from tests.support.devices import ON_DEVICE
from tests.support.flops import counted_run
from tests.support.forks import fork
from tests.support.parts import Net, own
from tests.support.presets import TINY, TINY_WEATHER
from tests.support.runs import TINY_DARCY, assert_same_bits, compose, rows, summary, train, train_all

COST = "diagnostics.cost=true"
PER_POINT = 2 * (2 * 21 + 3 * 14)
"""Both layers of `Net` run forward and for their weights' gradients, and only the second for its input's."""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "error"),
    [
        (TINY["transolver"], 1e-5),
        ([*TINY["transolver"], "training.freeze=[*blocks.0.*]"], 1e-5),
        (TINY["weather"], 1e-9),
        ([*TINY_WEATHER, "data.rollout_steps=3", "data.rollout_growth=2", "training.steps=6"], 1e-3),
        (TINY["se_a"], 0.04),
        (TINY["dpa3"], 0.04),
    ],
    ids=["fields", "frozen", "weather", "curriculum", "se_a", "dpa3"],
)
def test_the_total_is_that_of_the_real_steps(tmp_path, keys, error):
    result, counted = counted_run(compose(tmp_path, *keys, COST))
    assert result["flops"] == pytest.approx(counted, rel=error)
    assert [row["flops"] for row in rows(tmp_path) if row["split"] == "train"][-1] == result["flops"]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_device_counts_what_the_cpu_does(tmp_path, precision):
    on_device = [ON_DEVICE, "training.processes=1", f"training.precision={precision}"]
    found = train(tmp_path / "device", *TINY_WEATHER, COST, *on_device)["flops"]
    assert found == pytest.approx(train(tmp_path / "cpu", *TINY_WEATHER, COST)["flops"])


class Deep(nn.Module):
    """It has 64 MB of weights, and as much of activations for one sample."""

    repeated_blocks = ("layers.*",)

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(64))

    def forward(self, x):
        x = x[:, :1, None].expand(-1, 512, 512).contiguous()
        for layer in self.layers:
            x = layer(x)
        return x[:, 0, :2]


@pytest.mark.gpu
def test_a_count_holds_neither_the_weights_nor_the_activations(tmp_path):
    config = own(compose(tmp_path, ON_DEVICE, "training.processes=1", "training.batch_size=1"))
    config["data"]["train"]["count"] = 1
    settings = check_config(config | {"model": {"_target_": f"{__name__}.Deep"}})
    gc.collect()
    with SignalWatch() as signals:
        survey = Launcher(signals, owns_process=False).start("survey", settings, steps=1)
    gc.collect()
    kept = torch.accelerator.memory_allocated()  # A device's libraries keep a workspace.
    assert torch.accelerator.max_memory_allocated() - kept < 16 << 20
    cost = Cost(*survey["batches"][0]["per_sample"][0])
    assert survey["weights"] == 64 << 20 and cost.block_bytes == pytest.approx(64 << 20)
    assert cost.flops == pytest.approx(2 * 512**3 * (3 * 64 - 1))


@pytest.mark.slow
def test_no_layout_changes_the_total(tmp_path):
    keys = [*TINY_DARCY, "training.steps=2", "model.n_hidden=272", COST]  # Its weights count as large.
    expected = counted_run(compose(tmp_path / "plain", *keys))[1]
    layouts = [
        ["training.zero_stage=3", "training.activation_checkpointing=true"],
        ["training.pipeline_parallel=2", "training.micro_batch_size=2"],
    ]
    results = train_all([compose(tmp_path / str(n), *keys, *each) for n, each in enumerate(layouts)], 2)
    assert [result["flops"] for result in results] == pytest.approx([expected] * 2)


@pytest.mark.slow
def test_the_total_survives_resumes_and_forks_and_counts_earlier_steps(tmp_path):
    def run(name, *keys):
        return runner.run(own(compose(tmp_path / name, "training.steps=6", "training.batch_size=4", *keys)))

    assert run("unbroken", COST)["flops"] == pytest.approx(22 * PER_POINT)
    run("resumed", COST, "training.stop_at_step=2")
    fork(tmp_path / "resumed", tmp_path / "fork", "training.batch_size=2")
    assert summary(tmp_path / "fork")["flops"] == pytest.approx(
        rows(tmp_path / "fork")[-2]["samples"] * PER_POINT
    )
    run("resumed", COST)
    assert_same_bits(tmp_path / "resumed", tmp_path / "unbroken")

    assert "flops" not in run("later", "training.stop_at_step=1")
    assert run("later", COST, "training.stop_at_step=2")["flops"] == pytest.approx(8 * PER_POINT)
    assert run("later", "training.stop_at_step=4")["flops"] is None
    assert run("later", COST)["flops"] == pytest.approx(22 * PER_POINT)


@pytest.mark.slow
def test_the_share_is_of_the_peak_of_all_ranks_and_needs_a_known_peak(tmp_path):
    keys = ["training.steps=2", "logging.every_steps=1", COST]
    known, unknown = (
        own(compose(tmp_path / "known", *keys, "diagnostics.peak_tflops=0.5")),
        own(compose(tmp_path / "unknown", *keys)),
    )
    results = train_all([known, unknown], 2)
    row, other = (
        json.loads((tmp_path / name / "metrics.jsonl").read_text().splitlines()[1])
        for name in ("known", "unknown")
    )
    assert row["speed/mfu"] == pytest.approx(row["speed/flops_per_second"] / 1e12)
    assert results[0]["mfu"] == pytest.approx(row["speed/mfu"])
    assert "speed/mfu" not in other and results[1]["mfu"] is None


class Unwatchable(Net):
    """`torch.func.grad` refuses to run while saved tensors are being watched."""

    def forward(self, x):
        return super().forward(x + torch.func.grad(lambda y: y.sin().sum())(x))


def test_a_count_that_fails_leaves_the_run_without_flops(tmp_path):
    config = own(compose(tmp_path, "training.steps=2", COST))
    result = runner.run(config | {"model": {"_target_": f"{__name__}.Unwatchable"}})
    assert result["status"] == "finished" and "flops" not in result
    assert "no FLOPs are logged" in (tmp_path / "run.log").read_text()


def test_recurrent_layers_ffts_and_complex_products_are_counted():
    lstm, weight = nn.LSTM(3, 5, bias=False), nn.Parameter(torch.ones(9, 2, dtype=torch.complex64))
    cost = PassCounter(lstm, []).count(lambda: lstm(torch.ones(7, 1, 3))[0].sum())
    # The inputs need no gradient, and neither does the first state.
    assert cost.flops == 2 * 20 * (7 * 3 * 2 + 7 * 5 * 3 - 5)
    signal = torch.ones(3, 16)
    cost = PassCounter(nn.Module(), []).count(lambda: (torch.fft.rfft(signal) @ weight).abs().sum())
    assert cost.flops == 3 * 2.5 * 16 * 4 + 2 * 8 * 3 * 9 * 2


@pytest.mark.parametrize(
    ("name", "keys", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", {"precision": "bf16"}, 989.5),
        ("NVIDIA H100 PCIe", {"precision": "bf16"}, 756),
        ("NVIDIA H200", {"tf32": True}, 494.5),
        ("NVIDIA H200 NVL", {"precision": "fp16"}, 835.5),
        ("NVIDIA A100-SXM4-80GB", {}, 19.5),
        ("NVIDIA GB200", {"precision": "bf16"}, 2500),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", {}, None),
        ("NVIDIA RTX A4000", {}, None),
        ("NVIDIA RTX A1000", {}, None),
        ("Tesla V100-SXM2-32GB", {"precision": "bf16"}, None),
    ],
)
def test_the_peak_follows_the_name_and_the_precision(name, keys, tflops):
    assert peak_flops(f"cuda ({name})", Training(**keys)) == (tflops and tflops * 1e12)
