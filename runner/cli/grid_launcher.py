"""Takes the place of Hydra's launcher for a planned grid, whose jobs have their folders already."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job
from hydra.types import HydraContext
from hydra.utils import get_class
from omegaconf import DictConfig, open_dict

from runner.base.errors import InputError
from runner.cli import presets
from runner.cli.given import with_given_options
from runner.cli.grid import GridJob
from runner.experiment.scheduler import PlannedJob
from runner.experiment.sweeps import JobFailed

log = logging.getLogger("hydra")


def quoted(path: object) -> str:
    """Returns a path as a value in Hydra's grammar for overrides."""
    text = str(path).replace("\\", "\\\\").replace("'", "\\'")
    return f"'{text}'"


@dataclass
class GridLauncher:
    """Runs a grid's `jobs` with `run_here`. Without that, it hands them to Hydra's launcher for a cluster."""

    folder: Path
    jobs: Sequence[GridJob]
    run_here: Callable[[Sequence[PlannedJob]], None] | None

    def install(self, config: DictConfig) -> None:
        """Makes the sweeper that Hydra is about to build use this launcher."""
        # Hydra's scan for plugins loads their modules again, so the sweeper's class is looked up now.
        sweeper_class: Any = get_class(config.hydra.sweeper._target_)
        usual_setup = sweeper_class.setup

        def setup(sweeper: Any, **arguments: Any) -> None:
            sweeper_class.setup = usual_setup
            sweeper.setup(**arguments)
            self._config, self._context, self._inner = sweeper.config, sweeper.hydra_context, sweeper.launcher
            self._batch_size, sweeper.max_batch_size = sweeper.max_batch_size or len(self.jobs), None
            sweeper.launcher = self
            # Hydra would compose every job once more, only to see that it can.
            sweeper.validate_batch_is_legal = lambda batch: None

        sweeper_class.setup = setup

    def launch(self, job_overrides: object, initial_job_idx: int) -> Sequence[JobReturn]:
        """Runs all jobs. The sweeper calls it once, and raises the first failure among the results."""
        if self.run_here:
            self.run_here(
                [
                    _HydraJob(job, self._overrides(job), self._config, self._context, number)
                    for number, job in enumerate(self.jobs)
                ]
            )
            return []
        results: list[JobReturn] = []
        for first in range(0, len(self.jobs), self._batch_size):
            batch = self.jobs[first : first + self._batch_size]
            results += self._inner.launch(list(map(self._overrides, batch)), initial_job_idx=first)
        return results

    def _overrides(self, job: GridJob) -> list[str]:
        subdir = os.path.relpath(job.folder, self.folder)
        return [*job.overrides, f"hydra.sweep.subdir={quoted(subdir)}"]


class _HydraJob(PlannedJob):
    """A job that starts as Hydra starts its own. Hydra's callbacks see its first start, and its end."""

    def __init__(
        self, job: GridJob, overrides: list[str], sweep: DictConfig, context: HydraContext, number: int
    ) -> None:
        super().__init__(job.folder)
        self._job, self._overrides, self._sweep, self._context = job, overrides, sweep, context
        self._number = int(job.folder.name) if job.folder.name.isdecimal() else number
        self._composed: DictConfig | None = None
        self._result: JobReturn | None = None

    def config(self) -> dict[str, Any]:
        assert self._composed is not None
        return with_given_options(presets.resolved(self._composed), self._composed.hydra)

    def planned_config(self) -> dict[str, Any]:
        return super().planned_config() if isinstance(self._job.config, InputError) else self._job.config

    def start(self, action: Callable[[], None]) -> None:
        if self._composed is None:
            self._composed = self._context.config_loader.load_sweep_config(self._sweep, self._overrides)
            with open_dict(self._composed):
                self._composed.hydra.job.id = self._composed.hydra.job.num = self._number
        if not self._sweep.get("sweep", {}).get("parallel"):
            log.info("\t#%d : %s", self._number, " ".join(filter_overrides(self._job.overrides)))
        context = HydraContext(self._context.config_loader, cast(Any, self))
        result = run_job(lambda _: action(), self._composed, "hydra.sweep.dir", "hydra.sweep.subdir", context)
        configure_log(self._sweep.hydra.hydra_logging, self._sweep.hydra.verbose)
        self._result = result
        if result.status == JobStatus.FAILED:
            raise result._return_value

    def on_job_start(self, **arguments: Any) -> None:
        """Passes the first start on to the callbacks. `run_job` calls it."""
        if self._result is None:
            self._context.callbacks.on_job_start(**arguments)

    def on_job_end(self, **_: Any) -> None:
        """Does nothing when `run_job` calls it, since a worker may still run the job, or halving go on."""

    def end(self, failure: JobFailed | None) -> None:
        assert self._result is not None and self._composed is not None
        self._result.status = JobStatus.FAILED if failure else JobStatus.COMPLETED
        self._result.return_value = failure or self.directory.summary.get("objective")
        HydraConfig.instance().set_config(self._composed)
        self._context.callbacks.on_job_end(config=self._composed, job_return=self._result)
        self._composed = self._result = None
