"""The job `train`: claims a run's directory, builds or restores the run, trains, and records how it ended."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

from runner.base import heartbeat
from runner.base.errors import RunError
from runner.base.followed import following
from runner.base.signals import stopped_by
from runner.config.live import how_to_continue
from runner.config.training import MESH_KEYS
from runner.engine import loop
from runner.engine.run import Run
from runner.jobs.active_run import ActiveRun, train_epoch, val_epoch
from runner.jobs.assembly import assemble
from runner.jobs.claim import check_data, claimed, refuse_other_files
from runner.jobs.conclusion import conclude
from runner.jobs.context import Context
from runner.jobs.generation import refuse_unfit_prompts
from runner.jobs.start_record import record_start
from runner.jobs.statistics import CachedStatistics
from runner.jobs.workload import build_workload
from runner.parallel.devices import device_name
from runner.parallel.world import raised_by_all

log = logging.getLogger(__name__)


def train(context: Context, command: Sequence[str] = ()) -> dict[str, Any]:
    """Trains or continues a run on this rank, and returns its summary. The user has typed `command`."""
    with opened(context, command) as parts:
        if parts:
            run = ActiveRun(context, parts)
            while not run.finished:
                train_epoch(run)
                if parts.timeline.validation_due(parts.state):
                    val_epoch(run)
    return context.world.no_timeout.on_main(lambda: context.directory.summary)


@contextmanager
def opened(context: Context, command: Sequence[str]) -> Iterator[Run | None]:
    """Yields the parts of the run, ready to train, or None if the run is finished already.

    After the block, it saves the run, and writes the model of a run that has ended. If the block leaves the
    run before its end, it must give the reason in `Run.stop`. All ranks must enter and leave it together.
    """
    world, directory = context.world, context.directory
    with ExitStack() as stack:
        if not world.no_timeout.on_main(lambda: stack.enter_context(claimed(context, command))):
            refuse_other_files(context)
            log.info(
                "%s is finished already. To train for longer, give resume.extend_to=STEPS.", directory.path
            )
            yield None
            return
        with world.no_timeout.failing_together():
            stack.enter_context(following(directory.path))
        log.info("Run directory: %s", directory.path)
        _describe_layout(context)
        refuse_unfit_prompts(context)
        workload = build_workload(context)
        statistics = CachedStatistics(context, workload.watch, may_write=True)
        stack.enter_context(workload.watch.blaming_changed_files())
        fingerprints = world.no_timeout.on_main(partial(check_data, context, workload.task_data, statistics))
        workload.warn_of_idle_devices(context)
        workload.warn_of_long_samples(context)
        run = assemble(
            context, workload, statistics, stack, partial(record_start, context, fingerprints, command, stack)
        )
        with _saving_at_the_end(run):
            loop.catch_up(run)  # A resumed run may have stopped just before a validation.
            yield run
        conclude(context, run, workload.members)
    if run.stop and run.stop.signal_number:
        advice = how_to_continue(context.settings.as_dict(), directory.path)
        consequence = f"Saved at step {run.state.step}. {advice}"
        raise raised_by_all(stopped_by(run.stop.signal_number, consequence))


@contextmanager
def _saving_at_the_end(run: Run) -> Iterator[None]:
    """Saves a checkpoint after the block, also after an error between two steps, such as a lost batch."""
    world = run.model.world
    try:
        try:
            with closing(run):
                yield
        except RunError as error:
            # At step 0 there is nothing to lose. After an inspection, a resumed run would inspect again.
            if error.between_steps and run.state.step not in (0, run.inspected_step):
                loop.save_checkpoint(run)
                run.writer.wait()
                error.args = (f"{error}\nThe run is saved at step {run.state.step}.",)
            raise
        finally:
            heartbeat.in_training_loop = False
        loop.save_checkpoint(run)
        run.writer.wait()
    except Exception as error:
        if isinstance(error, RunError) and error.on_all_ranks:
            run.writer.wait()
            world.no_timeout.on_main(lambda: run.directory.update_summary(**run.summary()))
        elif world.size == 1:  # The lock must outlast a checkpoint that is still being written.
            with suppress(RunError, OSError):
                run.writer.wait()
        raise


def _describe_layout(context: Context) -> None:
    world, training = context.world, context.settings.training
    note = " (a world of one process has nothing to shard)" if world.size == 1 and training.zero_stage else ""
    note += "".join(f", {key}={value}" for key in MESH_KEYS if (value := getattr(training, key)) != 1)
    log.info(
        "Layout: %d %s on %s, %s, ZeRO stage %d%s",
        world.size,
        "process" if world.size == 1 else "processes",
        device_name(world.device),
        training.precision,
        training.zero_stage,
        note,
    )
