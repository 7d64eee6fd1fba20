"""Offers `runner.start`, which opens a run for a loop in the user's own script or notebook."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.base.errors import InputError
from runner.base.signals import SignalWatch
from runner.config.binding import with_changes_allowed
from runner.config.check import check_config, experiment_values
from runner.config.options import OptionError
from runner.config.settings import Settings
from runner.config.training import Training
from runner.experiment import live_objects
from runner.experiment.launcher import Launcher, code_choice, from_caller
from runner.experiment.run_code import Choice, code_for_first_command
from runner.experiment.script_run import ScriptRun, close_earlier, open_run
from runner.experiment.shared_process import SharedProcess
from runner.launch import slurm
from runner.launch.processes import under_launcher
from runner.parallel.world import Channel, raised_by_all
from runner.store.code_import import Code
from runner.store.stored_run import StoredRun

if TYPE_CHECKING:
    from runner.parallel.cluster import Cluster

_cluster: "Cluster | None" = None
"""The ranks of `torchrun` or `srun`. They stay connected for all runs of the script."""


def start(
    config: Mapping[str, Any],
    *,
    model: Any = None,
    loss: Any = None,
    train: Any = None,
    val: Any = None,
    test: Any = None,
    code: Choice | None = None,
) -> ScriptRun:
    """Opens a run for your own training loop. If `run_dir` holds the run already, it continues.

    Pass the result to `runner.train_epoch` and `runner.val_epoch`. Use it in a `with` statement, or call its
    `close` method. Closing saves a checkpoint, and writes the model file if the run has reached its end.
    Under `torchrun` or `srun`, every process must make the same calls.

    Args:
        config: The result of `runner.compose`, or a dict as for `runner.run`. A Python object may stand in
            place of a `_target_`, for example among the `metrics` or the `training.callbacks`.
        model: An `nn.Module` to train instead of the config's model. It is changed in place.
        loss: A loss module or function to use instead of the config's loss.
        train: A map-style dataset to use instead of the config's training data.
        val: A map-style dataset to use instead of the config's validation data.
        test: A map-style dataset to use instead of the config's test data.
        code: `"saved"` or `"current"`, if you have edited your code since the run began. See `runner.run`.

    Returns:
        The open run. It has the attributes `model`, `step`, `total_steps`, `finished`, `path`, `summary` and
            `rank`, and the methods `save` and `close`.

    Raises:
        InputError: If the config or the data has a mistake, or if `run_dir` holds another experiment.

    Example:
        ```python
        import runner

        with runner.start(runner.compose("training.steps=20", "run_dir=runs/b")) as run:
            while not run.finished:
                runner.train_epoch(run)
                print(run.step, runner.val_epoch(run))
        ```
    """
    if not isinstance(config, Mapping):
        raise InputError(f"runner.start takes a config, as runner.compose returns it, not {config!r:.60}.")
    parts = {"model": model, "loss": loss, "train": train, "val": val, "test": test}
    given = live_objects.with_parts(config, {name: part for name, part in parts.items() if part is not None})
    # An open run has its settings on its model, so it is closed before that is looked at.
    close_earlier(given.get("run_dir") and _absolute(given["run_dir"]), given.get("model"))
    given, objects = live_objects.separated(given)
    choice, cluster = code_choice(code), _join_ranks(given)
    channel = cluster.channel if cluster else Channel()
    live_objects.share_constants(given, channel)

    # The caller has chosen each live object, as if by a key on the command line.
    config = with_changes_allowed(from_caller(given), objects)
    if not given.get("run_dir"):  # Each rank has made up a name of its own.
        config["run_dir"] = channel.broadcast(config["run_dir"])
    config["run_dir"] = _absolute(config["run_dir"])
    if saved := channel.on_main(lambda: _saved_config(config["run_dir"])):
        with channel.failing_together():
            live_objects.settle_digests(config, saved, accepts_changes=choice == "current")
    chosen = channel.on_main(lambda: code_for_first_command(config["run_dir"], config, choice).to_json())
    launcher = Launcher(SignalWatch(), cluster, owns_process=False)
    with Code.from_json(chosen).in_use() as own_code:
        with channel.failing_together():
            settings = check_config(config)
            _refuse_other_processes(settings, launcher)
            live = live_objects.prepared(objects, settings.training.precision)
        _refuse_different_configs(settings, channel)
    return open_run(SharedProcess(launcher, settings, own_code, live))


def _absolute(run_dir: object) -> str:
    return str(Path(str(run_dir)).expanduser().resolve())


def _saved_config(run_dir: str) -> dict[str, Any]:
    run = StoredRun(run_dir)
    return run.config if run.config_file.exists() else {}


def _join_ranks(config: Mapping[str, Any]) -> "Cluster | None":
    """Returns the ranks of `torchrun` or `srun`, if one of those has started this script."""
    global _cluster
    if not under_launcher():
        os.environ.update(slurm.rank_variables())
    if under_launcher() and not _cluster:
        minutes = (config.get("training") or {}).get("timeout_minutes") or Training().timeout_minutes
        _cluster = Launcher(SignalWatch()).join(minutes)
    return _cluster


def _refuse_other_processes(settings: Settings, launcher: Launcher) -> None:
    """Refuses a layout that the script's own processes cannot form. No others are started for it."""
    training = settings.training
    if not launcher.cluster:
        count = training.min_world_size if training.processes == "auto" else training.processes
        if count > 1:
            cure = f"a script starts no processes. Run it with torchrun --nproc-per-node={count}."
            raise OptionError("training.processes", training.processes, cure)
        settings = replace(settings, training=replace(training, processes=1))
    launcher.count_processes(settings)


def _refuse_different_configs(settings: Settings, channel: Channel) -> None:
    """Refuses ranks that would train one model with different configs."""
    own = {"run_dir": settings.run_dir, **experiment_values(settings.as_dict())}
    first, *others = channel.gather(own)
    for rank, other in enumerate(others, start=1):
        if key := next((key for key in first | other if first.get(key) != other.get(key)), None):
            problem = f"{key} is {first.get(key)} on rank 0, but {other.get(key)} on rank {rank}."
            cure = "The processes train one model together, so give runner.start the same config on all."
            raise raised_by_all(InputError(f"{problem} {cure}"))
