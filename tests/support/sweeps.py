"""Sweeps over the project of `project.py`, in which a test can let a job crash or wait at a chosen step."""

from runner.store.stored_run import runs_in
from tests.support.project import MINE, write_project

SWEEP = (*MINE, "-m", "hydra.sweep.dir=sweep", "training.threads=1")
WITH_MISHAPS = "training.callbacks=[{_target_:mishap.Mishap,rate:'${schedule.start_lr}'}]"
_MISHAP = """
import ctypes, os, signal, time
from pathlib import Path


class Mishap:
    def __init__(self, rate):
        self.rate = rate

    def after_update(self, model, progress, outcome):
        if (order := Path(f"mishap_{self.rate}_{progress.step + 1}")).exists():
            code = order.read_text()
            order.unlink()
            exec(code)


def meet(name):
    # Returns once two jobs are here, each of which leaves its process id and its cores.
    Path(f"{name}_{os.getpid()}").write_text(str(sorted(os.sched_getaffinity(0))))
    while len(list(Path().glob(f"{name}_*"))) < 2:
        time.sleep(0.01)
"""


def write_sweep_project(folder):
    (write_project(folder) / "mishap.py").write_text(_MISHAP)
    return folder


def order_mishap(project, rate, step, code):
    """Lets the next job with this learning rate that makes this step run `code`, given `WITH_MISHAPS`."""
    (project / f"mishap_{rate}_{step}").write_text(code)


def jobs(folder, *keys):
    """The value of each key in each job's config, by the job's name."""

    def value(config, key):
        for name in key.split("."):
            config = config[name]
        return config

    return {
        str(job.path.relative_to(folder)): tuple(value(job.config, key) for key in keys)
        for job in runs_in(folder)
    }


def ends(folder):
    """Each job's status and step."""
    return [(job.summary.get("status"), job.summary.get("step")) for job in runs_in(folder)]


def starts(folder):
    """The number of times that each job has been started."""
    return [sum(event["event"] == "start" for event in job.provenance["events"]) for job in runs_in(folder)]
