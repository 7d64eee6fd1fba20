"""Runs the planned jobs of a sweep on this machine: in turn or in parallel, to their ends or by halving.

A sweep's first command and `resume` both come here. All that a sweep has done is in its jobs' folders, so
either can be killed at any moment. Several commands on one sweep share its jobs.
"""

import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from runner.base.errors import InputError, RunError
from runner.base.fingerprint import fingerprint
from runner.base.locks import Lock
from runner.base.paths import in_order
from runner.base.signals import stopped_by
from runner.config.check import resume_command
from runner.config.options import OptionError
from runner.config.sweep import Sweep
from runner.experiment import device_errors, halving, requeue, sweeps
from runner.experiment.launcher import Launcher
from runner.experiment.run_code import Choice
from runner.experiment.slots import Slot, open_slots
from runner.experiment.sweep_progress import SweepProgress
from runner.experiment.sweeps import JobFailed, JobStopped
from runner.launch.pool import WorkerDied, wait_for_any
from runner.store.provenance import record_failure
from runner.store.run_directory import RunDirectory
from runner.store.stored_run import runs_in

_POLL_SECONDS = 0.1


class PlannedJob:
    """A job of a sweep, whose config is the saved one. `cli/` has a subclass that runs it within Hydra."""

    def __init__(self, folder: Path) -> None:
        self.directory = RunDirectory(folder)

    def config(self) -> dict[str, Any]:
        """Returns the job's config, which need not be checked. Raises an `InputError` if it has none."""
        return self.directory.config

    def planned_config(self) -> dict[str, Any]:
        """Works like `config`, but may be called before the job has started."""
        return self.directory.config

    def start(self, action: Callable[[], None]) -> None:
        """Calls `action`, which runs the job or hands it to a worker. Halving starts a job several times."""
        action()

    def end(self, failure: JobFailed | None) -> None:
        """Is called once, when this command has nothing more to do for the job."""


def refuse_parallel_ranks(options: Sweep, launcher: Launcher) -> None:
    """Raises an `OptionError` if jobs are to run in parallel although all processes exist already."""
    if options.parallel is not None and launcher.cluster:
        problem = "the processes of torchrun or srun run each job together."
        cure = "Give sweep.parallel=null, or start one process and give training.processes=N."
        raise OptionError("sweep.parallel", options.parallel, f"{problem} {cure}")


def run_jobs(
    folder: Path,
    jobs: Sequence[PlannedJob],
    options: Sweep,
    launcher: Launcher,
    adjust: sweeps.Adjust | None,
    choice: Choice | None,
) -> None:
    """Runs `jobs` of the sweep in `folder`. If any fail, it raises `JobFailed` after the others have run.

    `adjust` and `choice` are those of `sweeps.run_job`.
    """
    parallel = options.parallel
    if not launcher.cluster and any(device_errors.had_sticky_error(job.directory) for job in jobs):
        parallel = parallel or 1  # Unlike this process, a worker can be replaced if the error comes again.
    configs = _planned_configs(jobs, adjust) if parallel or options.halving else {}
    if options.halving:
        halving.refuse_early_amendments(configs)
    with _requeueing(jobs, adjust), ExitStack() as stack:
        progress = stack.enter_context(SweepProgress(folder, len(jobs), is_shown=parallel is not None))
        scheduler = _Scheduler(folder, replace(launcher, defers_requeue=True), adjust, choice, progress)
        if parallel is not None:
            scheduler.idle = open_slots(folder, parallel, list(configs.values()))
            stack.callback(scheduler.close)
        if (sweeps.read_sweep(folder) or {}).get("options", Sweep().as_dict()) != options.as_dict():
            sweeps.update_sweep(folder, options=options.as_dict())  # A later `resume` goes on in this way.
        if options.halving:
            jobs = _halve(scheduler, jobs, options.halving)
        scheduler.run(jobs)
    if failed := in_order(scheduler.failures):
        raise scheduler.failures[failed[0]]


@contextmanager
def _requeueing(jobs: Sequence[PlannedJob], adjust: sweeps.Adjust | None) -> Iterator[None]:
    """Requeues the SLURM job, if the configs ask for that, after the block has stopped for lack of time."""

    def progress() -> list[object]:
        summaries = (job.directory.summary for job in jobs)
        return [(summary.get("step", 0), summary.get("rungs")) for summary in summaries]

    before = progress()
    try:
        yield
    except RunError as error:
        if error.exit_status > 128 and any(map(requeue.is_wanted, _planned_configs(jobs, adjust).values())):
            requeue.note_progress(progress() != before)
            requeue.after_signal(error.exit_status - 128, "The sweep is saved.")
        raise


def _planned_configs(jobs: Sequence[PlannedJob], adjust: sweeps.Adjust | None) -> dict[Path, dict[str, Any]]:
    configs = {}
    for job in jobs:
        with suppress(InputError):  # That job fails by itself, and the others go on.
            config = job.planned_config()
            configs[job.directory.path] = adjust(config) if adjust else config
    return configs


def _halve(scheduler: "_Scheduler", jobs: Sequence[PlannedJob], factor: int) -> Sequence[PlannedJob]:
    """Takes the `jobs` through the rungs, and returns those that are to run to their ends.

    The folder's other jobs compete with what they have reached, but are not trained.
    """
    folder = scheduler.folder
    rivals = [job.path for job in runs_in(folder)]
    for divisor in halving.divisors(factor):
        scheduler.run(jobs, divisor)
        sweeps.stop_if_moved(folder)
        jobs = [job for job in jobs if job.directory.path not in scheduler.failures]
        ranking = halving.rank(rivals, scheduler.failures, divisor, factor)
        rung = f"Halving at 1/{divisor} of the steps"
        if any(job.directory.path in ranking.behind for job in jobs):
            scheduler.progress.tell(f"{rung} waits for stopped jobs. Continue with: {resume_command(folder)}")
            scheduler.end(jobs)
            return []
        halving.mark([path for path in ranking.dropped if path not in scheduler.failures], is_dropped=True)
        halving.mark(ranking.behind, is_dropped=False)
        scheduler.end([job for job in jobs if job.directory.path not in ranking.promoted])
        jobs = [job for job in jobs if job.directory.path in ranking.promoted]
        if not ranking.promoted:
            if scheduler.failures:
                return []
            raise RunError(f"{rung}: no job has a finite objective. Check best.score, and the jobs' run.log.")
        names = ", ".join(str(path.relative_to(folder)) for path in in_order(ranking.promoted))
        scheduler.progress.tell(f"{rung}: {len(ranking.promoted)} of {len(rivals)} jobs go on ({names}).")
        if ranking.num_contests > 1:
            scheduler.progress.tell(
                f"The jobs have {ranking.num_contests} different objectives or validation sets. "
                "Each job is ranked among those with the same."
            )
        rivals = [path for path in rivals if path in ranking.promoted]
    halving.mark(rivals, is_dropped=False)
    return jobs


@dataclass
class _Turn:
    """A job that this command is running, with the lock that keeps other commands from it."""

    job: PlannedJob
    lock: Lock
    slot: Slot | None = None
    failure: JobFailed | None = None
    stop_status: int = 0
    """The exit status that belongs to the signal which has stopped the job, if one has."""


@dataclass
class _Scheduler:
    """Starts jobs as places become free. Without slots, it runs each job in this process."""

    folder: Path
    launcher: Launcher
    adjust: sweeps.Adjust | None
    choice: Choice | None
    progress: SweepProgress
    idle: list[Slot] = field(default_factory=list)
    failures: dict[Path, JobFailed] = field(default_factory=dict)
    _running: list[_Turn] = field(default_factory=list)
    _waiting: deque[PlannedJob] = field(default_factory=deque)
    _retried: set[PlannedJob] = field(default_factory=set)
    _stop_status: int = 0
    _locks: ExitStack = field(default_factory=ExitStack)

    def run(self, jobs: Sequence[PlannedJob], divisor: int | None = None) -> None:
        """Runs the jobs to the rung that `divisor` gives, or else to their ends."""
        self._waiting.extend(jobs)
        while self._running or (self._waiting and not self._stop_status):
            for _ in range(len(self._waiting)):
                if self._should_stop() or (self._running and not self.idle):
                    break
                self._start(self._waiting.popleft(), divisor)
            if self._running:
                wait_for_any([turn.slot.worker for turn in self._running if turn.slot], _POLL_SECONDS)
            elif self._waiting:  # Other commands have these jobs, and may be stopped before they end them.
                time.sleep(_POLL_SECONDS)
            self._should_stop()
            for turn in list(self._running):
                self._collect(turn, divisor)
            self.progress.show(turn.job.directory for turn in self._running)
        if self._stop_status:
            consequence = f"Continue the sweep with: {resume_command(self.folder)}"
            raise stopped_by(self._stop_status - 128, consequence)

    def end(self, jobs: Sequence[PlannedJob]) -> None:
        """Tells jobs that this command is done with them."""
        for job in jobs:
            failure = self.failures.get(job.directory.path)
            job.end(failure)
            self.progress.count(job.directory, has_failed=failure is not None)

    def close(self) -> None:
        """Ends the workers. If jobs are still running, which only an error leaves, they save first."""
        busy = [turn.slot.worker for turn in self._running if turn.slot]
        try:
            if not self._stop_status:
                self._stop(128 + signal.SIGTERM)
                for worker in busy:
                    with suppress(WorkerDied):
                        worker.answer()
            for slot in self.idle:
                slot.worker.release()
            for slot in self.idle:
                slot.worker.close()
        finally:
            for worker in (*busy, *(slot.worker for slot in self.idle)):
                worker.kill()
            self._locks.close()

    def _should_stop(self) -> bool:
        if self.launcher.signals.received:
            self._stop(128 + self.launcher.signals.received)
        return bool(self._stop_status)

    def _stop(self, status: int) -> None:
        """Starts no further job, and asks the running ones to save and stop."""
        if not self._stop_status:
            self._stop_status = status
            # A worker may have had the terminal's Ctrl-C already, and would not save after a second.
            number = signal.SIGTERM if status == 128 + signal.SIGINT else status - 128
            for turn in self._running:
                if turn.slot:
                    turn.slot.worker.send_signal(number)

    def _start(self, job: PlannedJob, divisor: int | None) -> None:
        sweeps.stop_if_moved(self.folder)
        lock = Lock(self.folder / f".turn_{fingerprint(self.progress.name(job.directory))}")
        if not lock.acquire(timeout=0):
            self._waiting.append(job)
            return
        turn = _Turn(job, lock)
        self._locks.callback(lock.release)
        job.start(partial(self._hand_over, turn, divisor))
        if not turn.slot:
            self._settle(turn, divisor)

    def _hand_over(self, turn: _Turn, divisor: int | None) -> None:
        """Gives a job to an idle worker, or runs it here if there are no workers."""
        directory = turn.job.directory
        if self.idle:
            with suppress(InputError):  # A job without a config needs no worker to fail.
                if config := sweeps.config_to_run(directory, turn.job.config, self.adjust):
                    turn.slot = self.idle.pop(0)
                    self._running.append(turn)
                    turn.slot.start(
                        config, command=self.launcher.command, choice=self.choice, divisor=divisor
                    )
                return
        try:
            sweeps.run_job(
                directory.path,
                turn.job.config,
                self.launcher,
                self.adjust,
                choice=self.choice,
                divisor=divisor,
            )
        except JobFailed as failure:
            turn.failure = failure
        except JobStopped as stop:
            turn.stop_status = int(stop.code or 0)

    def _collect(self, turn: _Turn, divisor: int | None) -> None:
        """Frees a job's slot if its worker has answered or died."""
        assert turn.slot is not None
        worker, directory = turn.slot.worker, turn.job.directory
        if not worker.has_answered():
            return
        self._running.remove(turn)
        self.idle.append(turn.slot)
        try:
            answer = worker.answer()
        except WorkerDied as death:
            if death.was_killed and divisor and turn.job not in self._retried:
                # A kill says nothing about the job, and would give its place to a worse one.
                self._retried.add(turn.job)
                self._waiting.append(turn.job)
                turn.lock.release()
                return
            answer = {"failure": f"The job's process {death}: see {worker.log_file}."}
            sweeps.stop_if_moved(self.folder)
            with suppress(InputError), directory.locked():
                record_failure(directory, answer["failure"])
        if answer.get("has_lost_device"):
            worker.kill()  # The next job starts a new process.
        if status := answer.get("stop"):
            turn.stop_status = status
            step = directory.summary.get("step", 0)
            self.progress.tell(f"Job {self.progress.name(directory)} has stopped at step {step}.")
        if "failure" in answer:
            turn.failure = JobFailed.of(directory, answer["failure"])
            self.progress.tell_failure(directory, answer["failure"])
        self._settle(turn, divisor)

    def _settle(self, turn: _Turn, divisor: int | None) -> None:
        """Releases a job that has ended or reached its rung, and records a failure or a stop."""
        turn.lock.release()
        if turn.failure:
            self.failures[turn.job.directory.path] = turn.failure
        if turn.stop_status:
            self._stop(turn.stop_status)
        elif turn.failure or divisor is None:
            self.end([turn.job])
        else:
            halving.refuse_job_without_objective(turn.job.directory)
