"""Defines the run that `runner.start` returns, and guards it against what a script does between calls."""

import atexit
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Self

from torch import nn

from runner.base.errors import InputError, RunError
from runner.data.loader import Loader
from runner.engine import loop
from runner.engine.evaluation import score
from runner.engine.run import Run
from runner.engine.stopping import Stop
from runner.engine.validation import validate_again
from runner.experiment import requeue
from runner.experiment.live_objects import borrowed, note_digests, weights_checksum
from runner.experiment.shared_process import SharedProcess
from runner.jobs.active_run import ActiveRun
from runner.jobs.context import Context
from runner.jobs.saved import restored
from runner.jobs.train import opened
from runner.parallel.model import ShardedModel
from runner.parallel.shards import local
from runner.parallel.world import raised_by_all
from runner.report.console import logging_to_console
from runner.store.provenance import Provenance
from runner.store.tensors import checksum

log = logging.getLogger(__name__)

_CLOSE, _FAIL = "close", "close after an error"
_open_runs: dict[str, "ScriptRun"] = {}
"""This process's open runs, by their folders."""


def open_run(process: SharedProcess) -> "ScriptRun":
    """Opens the run that the process's settings describe. All ranks must call it."""
    context = process.context
    with process.taken_over(), ExitStack() as stack:
        with context.world.no_timeout.failing_together():
            first_weights = weights_checksum(process.objects)
        stack.enter_context(borrowed(process.objects, context.settings.training))
        stack.enter_context(logging_to_console(context.world.is_main))
        first_step = context.directory.summary.get("step", 0)
        try:
            parts = stack.enter_context(opened(context, process.launcher.command))
        except RunError as error:
            if error.exit_status > 128:
                process.requeue_if_due(first_step, error.exit_status - 128)
            raise
        if first_weights:
            is_new = parts is not None and parts.saved_step is None
            context.world.no_timeout.on_main(lambda: _note_first_weights(context, first_weights, is_new))
        if parts:
            run: ScriptRun = TrainingRun(process, stack, parts)
        else:
            split = "val" if context.directory.summary.get("val") else "train"
            saved = restored(context, str(context.directory.path), "last", split, "scoring")
            run = FinishedRun(process, stack, *stack.enter_context(saved))
    _open_runs[str(context.settings.run_dir)] = run
    return run


def _note_first_weights(context: Context, weights: str, is_new: bool) -> None:
    """Records the weights that a live model begins a new run with, so that `compare` tells runs apart."""
    if not is_new:
        log.info("The live model takes the weights of this run, in place of its own.")
    elif not context.settings.init_from:
        provenance = Provenance(context.directory)
        provenance.record["initial_weights"] = weights
        provenance.write()


def close_earlier(run_dir: object, model: object) -> None:
    """Closes this process's open runs in `run_dir` or of `model`, as when a notebook's cell runs again."""
    for folder, run in list(_open_runs.items()):
        if folder == run_dir or any(module is model for module in run.model.modules()):
            run.close()


@atexit.register
def _abandon_open_runs() -> None:
    """Leaves the open runs as a second Ctrl-C would. Saving needs a thread, and Python starts none at exit.

    Python would otherwise wait for the loader's workers for ever.
    """
    for folder, run in list(_open_runs.items()):
        if run.rank == 0 and isinstance(run, TrainingRun):
            problem = f"{folder} was left open, so it ends at its last checkpoint."
            print(f"Warning: {problem} Use `with runner.start(...)`, or call run.close().", file=sys.stderr)
        with suppress(KeyboardInterrupt), run._leaving():
            raise KeyboardInterrupt


class ScriptRun(ActiveRun):
    """A run that `runner.start` has opened. Use it in a `with` statement, or call `close` at the end."""

    def __init__(self, process: SharedProcess, stack: ExitStack) -> None:
        self._context = process.context
        self._process = process
        self._stack: ExitStack | None = stack.pop_all()  # These contexts stay entered until `close`.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(_CLOSE if kind is None else _FAIL)

    def __repr__(self) -> str:
        status = "open" if self._stack else "closed"
        return f"<{status} run {self.path}, at step {self.step} of {self.total_steps}>"

    def close(self) -> None:
        """Saves a checkpoint, writes the model if the run has ended, and frees the run directory."""
        self._close(_CLOSE)

    def _close(self, call: str) -> None:
        if not self._stack:
            return
        with self._process.taken_over(), self._leaving():
            # A rank that has made another call gets an error for it, and then comes here too.
            while not set(calls := self._context.world.host.gather(call)) <= {_CLOSE, _FAIL}:
                pass
            self._wind_up(has_failed=_FAIL in calls)

    def _wind_up(self, has_failed: bool) -> None:
        """Does the work that is still due before the run is saved and closed."""

    @contextmanager
    def _leaving(self) -> Iterator[None]:
        """Closes the run after the block. An error in the block is recorded as the run's failure."""
        stack, self._stack = self._stack, None
        assert stack is not None
        _open_runs.pop(str(self._context.settings.run_dir), None)
        try:
            with stack:
                yield
        finally:
            note_digests(self._context.settings.as_dict(), self._process.objects)

    @contextmanager
    def _working(self, call: str) -> Iterator[None]:
        if not self._stack:
            raise InputError(f"{call}: {self.path} is closed. Call runner.start to open it again.")
        with self._process.taken_over():
            calls = self._context.world.host.gather(call)
            if rank := next((rank for rank, other in enumerate(calls) if other != calls[0]), None):
                problem = f"Rank 0 has called {calls[0]}, but rank {rank} {calls[rank]}."
                raise raised_by_all(RunError(f"{problem} All ranks must make the same calls."))
            yield


class TrainingRun(ScriptRun):
    """A script's run that had not finished when it was opened.

    Between the calls the model is in evaluation mode, so that a look at its output changes no batch
    statistics. The script may change its weights. They are then saved and validated anew where that matters.
    """

    def __init__(self, process: SharedProcess, stack: ExitStack, parts: Run) -> None:
        self._parts = parts
        self._first_step = parts.state.step
        self._parameters = {id(each): each.requires_grad for each in self.model.parameters()}
        self._lend_model()
        super().__init__(process, stack)

    @property
    def finished(self) -> bool:
        return not self._stack or super().finished

    @contextmanager
    def _working(self, call: str) -> Iterator[None]:
        with super()._working(call):
            self._refuse_other_parameters()
            self._reload_live_data()
            try:
                self._take_model_back()
                yield
            except BaseException:
                with self._leaving():  # The error may have come in the middle of an update.
                    raise
            if (stop := self._parts.stop) and stop.signal_number:
                with self._leaving():
                    pass
            self._lend_model()

    def _wind_up(self, has_failed: bool) -> None:
        parts = self._parts
        self._take_model_back()
        if not has_failed:
            loop.catch_up(parts)
        if has_failed or not parts.is_over:
            parts.stop = Stop("an error in the script" if has_failed else "the script", is_chosen=True)

    @contextmanager
    def _leaving(self) -> Iterator[None]:
        """Also requeues a SLURM job that has run out of time, as the command does."""
        try:
            with super()._leaving():
                yield
        except RunError as error:
            if error.exit_status > 128:
                self._process.requeue_if_due(self._first_step, error.exit_status - 128)
            raise
        finally:
            self.model.eval()
        if (stop := self._parts.stop) and stop.is_chosen:
            requeue.note_progress(self.step != self._first_step)
        else:
            self._process.requeue_if_due(self._first_step, 0)

    def _lend_model(self) -> None:
        """Puts the model into evaluation mode, and notes what `_take_model_back` needs."""
        parts, state = self._parts, self._parts.state
        self._modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        # Only a checkpoint or the last validation can be outdated by a change of the weights.
        is_recorded = parts.saved_step == state.step or state.validated_step == state.total_steps
        self._checksum = _checksum(parts.model) if is_recorded else None

    def _take_model_back(self) -> None:
        """Restores the model's mode, and drops gradients and records that the script has outdated."""
        parts, state = self._parts, self._parts.state
        parts.model.reshard()
        has_changed = self._checksum is not None and self._checksum != _checksum(parts.model)
        self.model.train()
        for module, mode in self._modes.items():
            module.training = mode
        parts.model.clear_gradients()
        if self._checksum is not None and parts.model.world.host.max([has_changed])[0]:
            parts.saved_step = None
            if state.validated_step == state.total_steps:
                validate_again(parts)

    def _reload_live_data(self) -> None:
        """Drops the batches that workers have loaded ahead, since the script may have changed a dataset."""
        if not any("data" in key.split(".")[:3:2] for key in self._process.objects):
            return
        self._parts.restart_batches()
        with self._context.world.host.failing_together():
            for data in self._parts.loader.task_data.values():
                for name, split in data.splits.items():
                    if len(split.source) != len(split.sizes):
                        raise InputError(
                            f"data.{data.with_prefix(name)} has {len(split.source)} samples now, but the run "
                            f"began with {len(split.sizes)}. Start a new run for other samples."
                        )

    def _refuse_other_parameters(self) -> None:
        """Refuses parameters that the optimizer does not know, since nothing would train them."""
        self._parts.model.reshard()
        with self._context.world.host.failing_together():
            for name, parameter in self.model.named_parameters():
                was_trainable = self._parameters.get(id(parameter))
                if was_trainable is None or (parameter.requires_grad and not was_trainable):
                    raise InputError(
                        f"The model's {name} is new or was frozen at the start, so the optimizer does not "
                        "have it. Change weights in place, or start a new run with the changed model."
                    )


class FinishedRun(ScriptRun):
    """A script's run that had finished before. It offers the saved model, and changes no file."""

    def __init__(self, process: SharedProcess, stack: ExitStack, model: ShardedModel, loader: Loader) -> None:
        super().__init__(process, stack)
        self._model, self._loader = model, loader
        self.model.eval()

    @property
    def model(self) -> nn.Module:
        return self._model.module

    @property
    def step(self) -> int:
        return int(self.summary["step"])

    @property
    def total_steps(self) -> int:
        return self.step

    @property
    def finished(self) -> bool:
        return True

    def _save(self) -> None:
        raise InputError(f"{self.path} is finished, so it takes no further checkpoint. Start a new run.")

    def _validate(self) -> dict[str, float]:
        return score(self._model, self._loader, "val") or {}


def _checksum(model: ShardedModel) -> str:
    """Returns a checksum of this rank's parameters and buffers."""
    return checksum("", {name: local(each) for name, each in (model.parameters | model.buffers()).items()})
