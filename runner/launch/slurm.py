"""Reads this process's place in a SLURM job from the environment, and requeues the job."""

import os
import re
import subprocess

from runner.base.errors import RunError

LOOPBACK = "127.0.0.1"


def rank_variables() -> dict[str, str]:
    """Returns the environment variables that `torchrun` would set, for a task of `srun` or submitit.

    The result is empty unless there are several tasks. It leaves out the address, the port, the number of
    threads and gloo's interface if the user has set them.
    """
    env = os.environ
    if env.get("SUBMITIT_EXECUTOR") == "local":
        size = local_size = env["SUBMITIT_LOCAL_NTASKS"]
        rank = local_rank = env.get("SUBMITIT_LOCAL_GLOBALRANK", "0")
        job, step = env["SUBMITIT_LOCAL_JOB_ID"], "0"
        host = LOOPBACK
    # A batch script has SLURM_NTASKS too, so that variable does not show that this is a task. In an
    # interactive step (SLURM_PTY_PORT), only one task has the terminal and runs the command.
    elif "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env:
        size = env["SLURM_STEP_NUM_TASKS"]
        rank, local_rank = env["SLURM_PROCID"], env["SLURM_LOCALID"]
        job, step = env["SLURM_JOB_ID"], env.get("SLURM_STEP_ID", "0")
        counts = tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE", size))
        host = first_host(env["SLURM_STEP_NODELIST"]) if len(counts) > 1 else LOOPBACK
        local_size = str(counts[int(env.get("SLURM_NODEID", 0))])
    else:
        return {}
    if size == "1":
        return {}
    defaults = {
        "MASTER_ADDR": host,
        # This is below the system's ephemeral ports, and differs between jobs and steps that share a node.
        "MASTER_PORT": str(20000 + (37 * int(job) + int(step)) % 12000),
        "OMP_NUM_THREADS": env.get("SLURM_CPUS_PER_TASK", "1"),
    }
    if host == LOOPBACK:
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    return {name: value for name, value in defaults.items() if name not in env} | {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": "0" if _sees_only_its_gpu() else local_rank,
        "LOCAL_WORLD_SIZE": local_size,
    }


def _sees_only_its_gpu() -> bool:
    """Returns whether SLURM has bound this task to a single GPU, which then has the index 0."""
    env = os.environ
    bindings = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND")
    is_bound = any("gpu" in f"{name}={env[name]}".lower() for name in bindings if name in env)
    return is_bound and "," not in env.get("CUDA_VISIBLE_DEVICES", ",")


def first_host(hosts: str) -> str:
    """Returns the first host of a SLURM node list, such as `gpu007` of `gpu[007-012,020],cpu3`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).split(",")[0]


def tasks_per_node(counts: str) -> list[int]:
    """Expands SLURM's list of task counts, for example `4(x2),3` to [4, 4, 3]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def job_id() -> str | None:
    """Returns the id by which `scontrol` knows this job, or None outside SLURM.

    In a job array this is `JOB_INDEX`, since the plain id of the last element would name the whole array.
    """
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def is_restart() -> bool:
    """Returns whether SLURM has started this job before."""
    return os.environ.get("SLURM_RESTART_COUNT", "0") != "0"


def is_out_of_time() -> bool:
    """Asks SLURM whether the job has reached its time limit, which sends the same signal as `scancel`."""
    return bool(re.search(r"\b(JobState=TIMEOUT|Reason=TimeLimit)\b", _scontrol("show", "job")))


def requeue() -> None:
    """Asks SLURM to end this job and put it back into the queue."""
    _scontrol("requeue")


def _scontrol(*words: str) -> str:
    """Runs `scontrol WORDS` on this job, and returns its output."""
    command = ["scontrol", *words, str(job_id())]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    except (OSError, subprocess.SubprocessError) as error:
        cause = str(getattr(error, "stderr", None) or error).strip()
        problem = f"`{' '.join(command)}` failed ({cause})"
        raise RunError(f"training.requeue: {problem}. The run is saved: submit the job again.") from error
