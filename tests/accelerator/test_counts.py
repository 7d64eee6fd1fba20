"""What a step asks of the device. Only the simulated one counts it, and its counts are exact."""

import gc
import json

import numpy as np
import pytest
import torch
import xarray as xr

import runner
from runner.store.stored_run import StoredRun
from tests.support.devices import KIND, ON_DEVICE
from tests.support.folders import real_data
from tests.support.presets import DOMAINS
from tests.support.runs import cli, compose, train, train_all

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(KIND != "sim", reason="needs the simulated device")]

FEW = ["data.num_train=16", "data.num_val=1"]


def last_steps(folder, cases, ranks):
    """By case, the third step's records, by kind: their names and bytes."""
    keys = [ON_DEVICE, "training.steps=3", "validation.every_steps=100", "logging.every_steps=100"]
    configs = [compose(folder / name, *own, *keys) for name, own in cases.items()]
    for name, config in zip(cases, configs, strict=True):
        meter = {"_target_": "simulated_gpu.meter.Meter", "file": str(folder / f"{name}.jsonl")}
        config["training"] |= {"callbacks": [meter], "processes": ranks}
    if ranks == 1:
        for config in configs:
            runner.run(config)
    else:
        train_all(configs, ranks)
    steps = {name: json.loads((folder / f"{name}.jsonl").read_text().splitlines()[-1]) for name in cases}
    kinds = ("launch", "wait", "upload", "collective")
    return {
        name: {kind: [record[1:3] for record in records if record[0] == kind] for kind in kinds}
        for name, records in steps.items()
    }


def assert_lean(step, launches):
    assert len(step["wait"]) == 1
    assert len(step["upload"]) <= 5
    assert len(step["launch"]) <= launches


@pytest.mark.parametrize(("preset", "launches"), [("darcy", 312), ("potential", 437), ("weather", 770)])
def test_a_step_on_one_device(tmp_path, preset, launches):
    keys = [f"experiment={preset}", *FEW, *["optimizer=adam"] * (preset == "potential")]
    assert_lean(last_steps(tmp_path, {"run": keys}, 1)["run"], launches)


def test_a_step_of_water(tmp_path):
    data = [f"data.{split}={real_data('deepmd/water/data_3')}" for split in ("train", "val")]
    assert_lean(last_steps(tmp_path, {"run": ["experiment=water", *data]}, 1)["run"], 500)


def test_a_step_on_two_devices(tmp_path):
    stage2, pieces = [*FEW, "training.zero_stage=2"], ["training.batch_size=8", "training.micro_batch_size=1"]
    muon = ["optimizer=hybrid_muon", "model.n_hidden=16"]  # Wide bfloat16 products are slow on a CPU.
    cases = {
        "ddp": FEW,
        "stage2": stage2,
        "muon": [*stage2, *muon],
        "pieces": [*stage2, *pieces],
        "bf16": [*stage2, *pieces, "training.precision=bf16"],
        "tensor": [*FEW, *muon, "training.tensor_parallel=2"],
    }
    steps = last_steps(tmp_path, cases, 2)
    for name, launches in {"ddp": 320, "stage2": 390, "muon": 520}.items():
        assert_lean(steps[name], launches)
    assert "broadcast" not in dict(steps["ddp"]["collective"] + steps["stage2"]["collective"])
    assert steps["pieces"]["collective"] == steps["stage2"]["collective"]
    assert [name for name, _ in steps["pieces"]["collective"]].count("all_gather") == 1
    gathered = {name: dict(steps[name]["collective"])["all_gather"] for name in ("pieces", "bf16")}
    assert gathered["bf16"] < 0.55 * gathered["pieces"]
    assert len(steps["tensor"]["collective"]) <= 10


@pytest.mark.parametrize("domain", DOMAINS)
def test_the_kalman_filter_waits_once_a_measurement(tmp_path, domain):
    keys = [*DOMAINS[domain], "optimizer=lkf", "training.max_grad_norm=null", "data.num_train=24"]
    steps = last_steps(tmp_path, {str(size): [*keys, f"training.batch_size={size}"] for size in (2, 8)}, 1)
    measurements = 5 if domain == "atoms" else 4
    assert len(steps["2"]["wait"]) == len(steps["8"]["wait"]) <= measurements + 1


@pytest.mark.parametrize(
    ("keys", "ranks", "told"),
    [
        (["training.batch_size=1"], 1, "can use only 1 of the 2 devices"),
        (["training.batch_size=1", "training.processes=2"], 2, "leaves 1 of 2 ranks idle"),
    ],
)
def test_no_device_idles_unsaid(tmp_path, keys, ranks, told):
    done = cli(*DOMAINS["fields"], *keys, "logging.plots=false", "run_dir=run", cwd=tmp_path)
    assert json.loads((tmp_path / "run" / "provenance.json").read_text())["processes"] == ranks
    assert told in done.stdout + done.stderr


@pytest.fixture
def quick_bfloat16():
    """Multiplies the simulated device's matrices in float32. Without AVX-512, bfloat16 is 40 times slower."""

    def mm(first, second):
        wide = torch.promote_types(first.dtype, torch.float32)
        return torch.mm(first.to(wide), second.to(wide), out=first.new_empty(0, dtype=wide)).to(first.dtype)

    def addmm(bias, first, second, **factors):
        parts = [each.to(torch.promote_types(first.dtype, torch.float32)) for each in (bias, first, second)]
        return torch.addmm(*parts, **factors, out=parts[0].new_empty(0)).to(first.dtype)

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", mm, "CPU")
    library.impl("addmm", addmm, "CPU")
    yield
    del library


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_the_large_weather_model_fits_at_a_quarter_of_a_degree(tmp_path, quick_bfloat16):
    """One sample of ERA5's 69 fields, with all the preset's blocks, at a quarter of its width.

    A pass needs at most four times as much at the full width, and the weights sixteen times.
    """
    width, rows, columns = 128, 576, 192
    levels = [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000]
    axes = {
        "time": np.datetime64("2020-01-01", "ns") + np.arange(3) * np.timedelta64(6, "h"),
        "level": levels,
        "latitude": np.linspace(87, -87, rows),
        "longitude": np.arange(columns) * 360 / columns,
    }
    surface, air, generator = ["2t", "10u", "10v", "msl"], list("zuvtq"), np.random.default_rng(0)
    dims = {name: [a for a in axes if a != "level" or name in air] for name in surface + air}
    fields = {n: (d, generator.random([len(axes[a]) for a in d], np.float32)) for n, d in dims.items()}
    xr.Dataset(fields, axes).to_netcdf(path := tmp_path / "fields.nc")
    keys = ["experiment=weather", "model=esfm_large", "data=grid", f"data.path={path}"]
    keys += [
        f"data.surf_vars={surface}",
        f"data.atmos_vars={air}",
        "data.train_window=[2020-01-01,2020-01-01]",
    ]
    keys += [f"model.embed_dim={width}", f"model.num_heads={width // 32}"]
    heads = [width // 64 << level for level in range(3)]
    keys += [f"model.encoder_num_heads={heads}", f"model.decoder_num_heads={heads[::-1]}"]
    keys += ["training.precision=bf16", "training.activation_checkpointing=true", "training.batch_size=1"]
    keys += [ON_DEVICE, "training.processes=1", "training.steps=1", "training.workers=0", "optimizer=adamw"]
    gc.collect()
    before = torch.accelerator.memory_allocated()
    train(run := tmp_path / "run", *keys)
    peak = 1e6 * StoredRun(run).rows[-1]["memory/peak_mb"] - before
    weights = (run / "model.safetensors").stat().st_size
    a_pass = 4 * (peak - weights) * 720 * 1440 / (rows * columns)
    with_gradients_and_adam = 4 * 16 * weights
    assert a_pass + with_gradients_and_adam < 60e9
