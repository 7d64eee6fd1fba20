"""What SLURM says of this process, and asking it for another turn. Imports no torch."""

import os
import re
import subprocess

from runner.base.errors import RunError

LOOPBACK = "127.0.0.1"


def rank_variables() -> dict[str, str]:
    """`torchrun`'s variables for a task of `srun` or submitit. Empty unless there are several tasks."""
    given = os.environ
    if given.get("SUBMITIT_EXECUTOR") == "local":
        size, rank = given["SUBMITIT_LOCAL_NTASKS"], given.get("SUBMITIT_LOCAL_GLOBALRANK", "0")
        job, step, host, local_rank, local_size = given["SUBMITIT_LOCAL_JOB_ID"], "0", LOOPBACK, rank, size
    # A batch script has SLURM_NTASKS too, and of an interactive step's tasks only one has the terminal.
    elif "SLURM_STEP_NUM_TASKS" in given and "SLURM_PTY_PORT" not in given:
        size, rank, local_rank = (given[f"SLURM_{name}"] for name in ("STEP_NUM_TASKS", "PROCID", "LOCALID"))
        job, step = given["SLURM_JOB_ID"], given.get("SLURM_STEP_ID", "0")
        counts = tasks_per_node(given.get("SLURM_STEP_TASKS_PER_NODE", size))
        host = first_host(given["SLURM_STEP_NODELIST"]) if len(counts) > 1 else LOOPBACK
        local_size = str(counts[int(given.get("SLURM_NODEID", 0))])
    else:
        return {}
    if size == "1":
        return {}
    has_own_gpu = given.get("CUDA_VISIBLE_DEVICES", ",").count(",") == 0 and any(
        "gpu" in f"{name}={given[name]}".lower()
        for name in ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND")
        if name in given
    )
    defaults = {
        "MASTER_ADDR": host,
        # Below the ports that the system hands out, and apart for the jobs and steps that share a node.
        "MASTER_PORT": str(20000 + (37 * int(job) + int(step)) % 12000),
        "OMP_NUM_THREADS": given.get("SLURM_CPUS_PER_TASK", "1"),
        **({"GLOO_SOCKET_IFNAME": "lo"} if host == LOOPBACK else {}),
    }
    return {name: value for name, value in defaults.items() if name not in given} | {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": "0" if has_own_gpu else local_rank,
        "LOCAL_WORLD_SIZE": local_size,
    }


def first_host(hosts: str) -> str:
    """Of a list such as `gpu[007-012,020],cpu3`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]


def tasks_per_node(counts: str) -> list[int]:
    """From a list such as `4(x2),3`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def job_id() -> str | None:
    """In an array, of this element: the last one's own number would name them all."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def is_restart() -> bool:
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def is_out_of_time() -> bool:
    """The time limit sends the same signal as `scancel`."""
    return bool(re.search(r"\b(JobState=TIMEOUT|Reason=TimeLimit)\b", _scontrol("show", "job")))


def requeue() -> None:
    _scontrol("requeue")


def _scontrol(*words: str) -> str:
    command = ["scontrol", *words, str(job_id())]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    except (OSError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip()
        problem = f"`{' '.join(command)}` failed ({cause})"
        raise RunError(f"training.requeue: {problem}. The run is saved: submit the job again.") from error
