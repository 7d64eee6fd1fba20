"""What is settled before a sweep's first job, so that `resume` finds the same jobs."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from runner.base.errors import InputError, report
from runner.cli import presets, sweeps
from runner.config.check import check_config
from runner.store.files import write_json
from runner.store.run_directory import RunDirectory


class SweepPlanner(Callback):
    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Saves each job's config or, for a sweeper that chooses its jobs as it goes, the seed of that."""
        folder, is_grid = Path(config.hydra.sweep.dir).resolve(), sweeps.is_grid(config.hydra)
        jobs = []
        with suppress(HydraException):  # Hydra reports these itself, in a moment.
            jobs = list(_planned_jobs(config, folder)) if is_grid else []
        if jobs and all(isinstance(job, InputError) for _, job in jobs):
            # Hydra turns an exception in a callback into a warning.
            raise SystemExit(report(jobs[0][1]))
        if jobs:  # Hydra would compose them all once more, only to see that it can.
            BasicSweeper.validate_batch_is_legal = lambda *_: delattr(BasicSweeper, "validate_batch_is_legal")  # type: ignore[method-assign]
        folder.mkdir(parents=True, exist_ok=True)
        for directory, job in jobs:
            directory.path.mkdir(parents=True, exist_ok=True)
            if isinstance(job, dict) and _is_vacant(directory) and not any(job["resume"].values()):
                directory.write_config(job)
        if not (sweep := sweeps.read_sweep(folder)):
            is_local = config.hydra.launcher._target_.endswith("BasicLauncher")
            sweep = {"arguments": sys.argv[1:], "working_directory": str(Path.cwd())}
            sweep |= {"is_planned": is_grid and is_local, "seed": secrets.randbelow(2**31)}
            write_json(folder / sweeps.SWEEP_FILE, sweep)
        sampler = config.hydra.sweeper.get("sampler") or {}
        if isinstance(sampler, DictConfig) and "seed" in sampler and sampler.seed is None:
            with read_write(sampler):
                sampler.seed = sweep.get("seed")

    def on_run_end(self, config: DictConfig, job_return: JobReturn | None = None, **_: Any) -> None:
        """The last of the callbacks. Hydra would go on to put a line of its own before the message."""
        if job_return and job_return.status == JobStatus.FAILED:
            raise SystemExit(1)


def _is_vacant(directory: RunDirectory) -> bool:
    """A job that failed before its first start gives way to the corrected command."""
    never_ran = directory.read_summary().get("status") == "failed" and not directory.provenance_file.exists()
    return never_ran or not directory.config_file.exists()


def _planned_jobs(config: DictConfig, folder: Path) -> Iterator[tuple[RunDirectory, Any]]:
    """Each job's directory, with its checked config or what is wrong with it."""
    for number, composed in enumerate(_compositions(config)):
        with open_dict(composed):
            composed.hydra.job.id = composed.hydra.job.num = number
        directory = RunDirectory(folder / str(composed.hydra.sweep.subdir))
        try:
            yield directory, check_config(sweeps.placed(presets.resolved(composed), directory)).as_dict()
        except InputError as error:
            yield directory, error


def _compositions(config: DictConfig) -> Iterator[DictConfig]:
    """Composing is slow, so jobs that differ only in plain values take turns in one composition."""
    loader = GlobalHydra.instance().config_loader()
    parser, naming = OverridesParser.create(loader), config.hydra.job.config.override_dirname
    axes = [f"{key}={values}" for key, values in (config.hydra.sweeper.params or {}).items()]
    given = parser.parse_overrides([*axes, *config.hydra.overrides.task])
    swept = {each.key_or_group for each in given if each.is_sweep_override() and not each.is_delete()}
    plain = {key for key in swept if not loader.get_group_options(key)}
    composed: dict[tuple[str, ...], DictConfig] = {}
    for lines in BasicSweeper.split_arguments(given, None)[0]:
        job = dict(zip(lines, parser.parse_overrides(list(lines)), strict=True))
        values = {
            line: o for line, o in job.items() if o.key_or_group in plain and not isinstance(o.value(), dict)
        }
        if (rest := tuple(line for line in lines if line not in values)) not in composed:
            composed[rest] = loader.load_sweep_config(config, list(lines))
        for override in values.values():
            OmegaConf.update(composed[rest], override.key_or_group, override.value(), merge=False)
        named = sorted(line for line, each in job.items() if each.key_or_group not in naming.exclude_keys)
        composed[rest].hydra.job.override_dirname = naming.item_sep.join(named).replace("=", naming.kv_sep)
        yield composed[rest]
