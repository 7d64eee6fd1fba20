"""Which device a rank gets, and the machines and layouts that are refused."""

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

import runner
from runner.launch import gpus
from runner.parallel import devices
from tests.support.folders import ROOT
from tests.support.processes import TIMEOUT_SECONDS
from tests.support.runs import QUIET, TINY_DARCY, cli, command, environment, summary, train

LISTING = "GPU 0: NVIDIA H100 PCIe (UUID: GPU-e7b3bccd)"
NO_DRIVER = "NVIDIA-SMI has failed because it could not communicate with the NVIDIA driver."
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040)"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes this a machine on which torch finds no accelerator, and gives it the tools and the card named."""
    for name in gpus.visible_devices():
        monkeypatch.delenv(name)

    def refuse():
        raise RuntimeError(f"{TOO_OLD}.")

    def set_up(tool=None, says="", has_card=False, counted=0, is_granted=False):
        if is_granted:
            (tmp_path / "nvidia0").touch()
        if tool:
            (tmp_path / tool).write_text(f"#!/bin/sh\necho '{says}'\n")
            (tmp_path / tool).chmod(0o755)
        if has_card:
            (tmp_path / "0000:01:00.0").mkdir()
            (tmp_path / "0000:01:00.0" / "vendor").write_text("0x10de\n")
            (tmp_path / "0000:01:00.0" / "class").write_text("0x030200\n")
            (tmp_path / "kfd").touch()
        monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(gpus, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    gpus.installed_gpu.cache_clear()
    yield set_up
    gpus.installed_gpu.cache_clear()


@pytest.mark.parametrize(
    ("parts", "named", "device"),
    [
        ({"tool": "nvidia-smi", "says": LISTING}, "(NVIDIA H100 PCIe)", "cuda"),
        ({"tool": "nvidia-smi", "says": NO_DRIVER, "has_card": True}, NO_DRIVER, "auto"),
        ({"tool": "rocm-smi", "has_card": True}, "(AMD)", "auto"),
        ({"tool": "nvidia-smi", "says": "No devices were found", "is_granted": True}, "(NVIDIA)", "auto"),
        ({"is_granted": True}, "(NVIDIA)", "auto"),
        ({"counted": 8}, "has a GPU", "auto"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_refused_with_the_cause(machine, tmp_path, parts, named, device):
    machine(**parts)
    with pytest.raises(runner.InputError) as refusal:
        train(tmp_path / "run", *TINY_DARCY, f"training.device={device}")
    assert all(words in str(refusal.value) for words in (named, TOO_OLD, "training.device=cpu"))
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.parametrize(
    "parts",
    [
        {"tool": "nvidia-smi", "says": NO_DRIVER},
        {"tool": "nvidia-smi", "says": "No devices found.", "has_card": True},
        {"has_card": True},
    ],
    ids=["a cluster's CPU node", "a job without GPUs", "a container without GPUs"],
)
def test_a_process_that_has_no_gpu_trains_on_the_cpu(machine, tmp_path, parts):
    machine(**parts)
    assert train(tmp_path / "run", *TINY_DARCY, "training.device=auto")["status"] == "finished"


def test_the_cpu_can_be_chosen_beside_an_unusable_gpu(machine, tmp_path, monkeypatch):
    machine("nvidia-smi", LISTING)
    assert train(tmp_path / "by_key", *TINY_DARCY, "training.device=cpu")["status"] == "finished"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert train(tmp_path / "hidden", *TINY_DARCY, "training.device=auto")["status"] == "finished"


def test_gpus_are_told_apart_by_their_uuids_and_not_by_their_indices(monkeypatch):
    def rank(index, uuid):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=uuid))
        return "cuda", devices.device_identity(torch.device("cuda", index))

    devices.refuse_unfit_devices([rank(0, "a"), rank(0, "b")])
    with pytest.raises(runner.InputError, match="ranks 0 and 2 would share one cuda device"):
        devices.refuse_unfit_devices([rank(0, "a"), rank(0, "b"), rank(1, "a")])
    with pytest.raises(runner.RunError, match="rank 0 has found the device cuda, but rank 1 the device cpu"):
        devices.refuse_unfit_devices([rank(0, "a"), ("cpu", "")])


def with_device(folder):
    """Returns an environment that keeps the search path, through which a simulated device is found."""
    return environment(PYTHONPATH=os.pathsep.join([str(folder), str(ROOT), os.getenv("PYTHONPATH", "")]))


@pytest.mark.gpu
@pytest.mark.parametrize(("visible", "status"), [("01", 0), ("00", 2)])
def test_tasks_that_see_one_device_each_use_it_unless_it_is_the_same(tmp_path, visible, status):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two accelerators")
    step = {"JOB_ID": os.getpid(), "STEP_ID": status, "STEP_NUM_TASKS": 2, "TRES_BIND": "gres/gpu:single:1"}
    tasks = []
    for rank, device in enumerate(visible):
        own = {
            f"SLURM_{key}": str(value) for key, value in (step | {"PROCID": rank, "LOCALID": rank}).items()
        }
        variables = with_device(tmp_path) | own | {"CUDA_VISIBLE_DEVICES": device, "SIM_DEVICES": "1"}
        arguments = command(*TINY_DARCY, *QUIET, "training.device=auto", "run_dir=run")
        tasks.append(
            subprocess.Popen(arguments, cwd=tmp_path, env=variables, stderr=subprocess.PIPE, text=True)
        )
    told = [task.communicate(timeout=TIMEOUT_SECONDS)[1] for task in tasks]
    assert [task.returncode for task in tasks] == [status] * 2, told
    assert "would share one" in told[0] if status else summary(tmp_path / "run")["status"] == "finished"


# NCCL's set-up, when a link is bad: the first collective on the device spins and never returns.
SPINNING = """
import os
if "RANK" in os.environ:
    import torch.distributed as dist
    source = '''
def all_reduce(tensor, *arguments, **keywords):
    while not tensor.is_cpu:
        pass
    usual(tensor, *arguments, **keywords)
'''
    names = {"usual": dist.all_reduce}
    exec(compile(source, dist.distributed_c10d.__file__, "exec"), names)
    dist.all_reduce = names["all_reduce"]
"""


@pytest.mark.gpu
def test_a_link_that_hangs_ends_the_job_before_it_reads_data(tmp_path):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two accelerators")
    (tmp_path / "sitecustomize.py").write_text(SPINNING)
    variables = with_device(tmp_path)
    keys = [
        *TINY_DARCY,
        *QUIET,
        "training.device=auto",
        "training.processes=2",
        "training.timeout_minutes=0.1",
    ]
    told = cli(*keys, "run_dir=run", cwd=tmp_path, status=1, env=variables).stderr
    assert "in _try_out" in told
    assert "NCCL_DEBUG=INFO" in told
