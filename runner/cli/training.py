"""`python -m runner [key=value ...]`: Hydra composes each job's config, and the launcher runs it."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from runner.base.errors import InputError, RunError, report, suggest
from runner.cli import overrides, presets, sweeps
from runner.cli.verbs import VERBS
from runner.config.check import MISSING_HEADER, check_config
from runner.config.options import OptionError
from runner.config.settings import Settings
from runner.experiment import Launcher
from runner.store.run_directory import RunDirectory

_CONFIG_ERRORS = (HydraException, OmegaConfBaseException)
_EXTRAS = {"optuna": "optuna", "submitit": "slurm"}
Action = Callable[[Settings], None]


class Job:
    """Hydra's task function. A cluster launcher pickles it and calls it in another process."""

    def __init__(
        self, launcher: Launcher | None, adjust: sweeps.Adjust | None, instead: Action | None = None
    ):
        self._launcher, self._adjust, self._instead = launcher, adjust, instead
        self.failure: Exception | None = None
        """Of a single run."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Job, (None, self._adjust)

    def __call__(self, composed: DictConfig) -> float | None:
        hydra_config = HydraConfig.get()
        given = hydra_config.overrides.task
        if hydra_config.mode == RunMode.MULTIRUN:
            folder = hydra_config.runtime.output_dir
            if self._instead:
                raise SystemExit(report(InputError("This shows one config. Leave out the sweep.")))
            compose, is_trial = partial(presets.resolved, composed), not sweeps.is_grid(hydra_config)
            return sweeps.run_job(folder, compose, self._launcher, self._adjust, given, is_trial)
        assert self._launcher is not None
        try:
            config = presets.resolved(composed)
            if config.get("run_dir") is None:
                is_chosen = hydra_config.run.dir != "."
                folder = hydra_config.runtime.output_dir if is_chosen else f"outputs/{presets.folder_name()}"
                config["run_dir"] = folder
            settings = _checked(config, hydra_config.runtime.choices)
            return (
                self._instead(settings) if self._instead else self._launcher.train(settings).get("objective")
            )
        except Exception as error:
            self.failure = error
            raise


def _checked(config: dict[str, Any], choices: Mapping[str, str]) -> Settings:
    """Hydra merges a part that an experiment spells out into the one that the group had chosen."""
    try:
        return check_config(config)
    except OptionError as error:
        group = error.key.partition(".")[0]
        if (choice := choices.get(group)) in presets.groups().get(group, ()):
            chosen = presets.compose_option(group, str(choice)).get(group, {})
            if chosen.get("_target_") != config[group].get("_target_"):
                raise InputError(
                    f"{error}\nThe keys of {group}={choice} are merged into yours. To drop them, put "
                    f"`- override /{group}: null` into your experiment's `defaults`."
                ) from error
        raise


def run_hydra(
    arguments: list[str],
    launcher: Launcher,
    adjust: sweeps.Adjust | None = None,
    instead: Action | None = None,
) -> int:
    """`adjust` turns a sweep job's saved config into the one to resume with. `instead` replaces training."""
    presets.register(VERBS)
    job = Job(launcher, adjust, instead)

    def task(composed: DictConfig) -> float | None:
        return job(composed)

    # Hydra takes `group=null` in a file, but not on the command line.
    arguments = [
        "~loss" if argument == "loss=null" else argument
        for argument in _flags_first(_with_config_path(arguments))
    ]
    # Hydra reads its arguments there, and lets errors through only with this variable.
    sys.argv[1:], os.environ["HYDRA_FULL_ERROR"] = arguments, "1"
    try:
        hydra.main(str(presets.CONF), "config", version_base="1.3")(task)()
    except (Exception, SystemExit) as error:
        if job.failure:
            raise job.failure from job.failure.__cause__
        if isinstance(error, _CONFIG_ERRORS):
            raise InputError(_explain(error, arguments)) from error
        if "No trials are completed" in str(error):
            raise RunError("Every trial of the search has failed: see their run.log.") from error
        raise
    return 0


def _with_config_path(arguments: list[str]) -> list[str]:
    """Hydra would look for a relative path inside this package. A run's config has no `hydra` section."""
    flags = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    flags.add_argument("--config-path", "-cp", type=Path)
    if not any(argument.startswith(("--config-path", "-cp")) for argument in arguments):
        return arguments
    own, others = flags.parse_known_args(arguments)
    if (directory := RunDirectory(own.config_path)).provenance_file.exists():
        overrides.saved_config(directory)
        usual = ["hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none"]
        usual += ["+hydra.callbacks.plan_sweep._target_=runner.cli.SweepPlanner"]
        usual += ["run_dir=null"] * bool({"-m", "--multirun"} & set(others))
        place = next((n for n, each in enumerate(others) if "=" in each and each[0] != "-"), len(others))
        others[place:place] = [
            key for key in usual if not any(o.startswith(key.split("=")[0] + "=") for o in others)
        ]
    return ["--config-path", str(directory.path), *others]


def _flags_first(arguments: list[str]) -> list[str]:
    """Hydra takes `-m` only before or after all overrides."""
    return sorted(arguments, key=lambda argument: argument not in ("-m", "--multirun"))


def _explain(error: Exception, arguments: list[str]) -> str:
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        own = "Your own conf folder is added with --config-dir FOLDER."
        if group.startswith("hydra/") and (extra := _EXTRAS.get(choice.partition("_")[0])):
            return f"{group}={choice} needs an extra. In the project's folder, run: pip install '.[{extra}]'"
        return f"{group}={choice}: no such option. {suggest(choice, error.options)} {own}"
    if isinstance(error, MissingConfigException) and (error.missing_cfg_file or "").startswith("options/"):
        return f"/{error.missing_cfg_file}: that _target_ has no options_class, so it has no defaults."
    if isinstance(error, OverrideParseException):
        if "=" not in error.override:
            return f"'{error.override}' is neither key=value nor a verb. {suggest(error.override, VERBS)}"
        key, _, value = error.override.partition("=")
        return (
            f"Hydra cannot read {error.override}. Quote a value with unusual characters: \"{key}='{value}'\""
        )
    if unknown := re.match(r"Could not override '(.*)'\.\nTo append to your config use \+(.*)", message):
        return _explain_unknown_key(unknown[1], unknown[2], arguments)
    if "Could not override '" in message and "@experiment" in message:
        return MISSING_HEADER
    cause = f"\n{error.__cause__}" if error.__cause__ else ""
    return "\n".join((message + cause).split("\n\nConfig search path")[0].splitlines()[:8])


def _explain_unknown_key(key: str, override: str, arguments: list[str]) -> str:
    """Hydra only knows that the key is absent. With it added, the config check knows the nearest one."""
    flags = argparse.ArgumentParser(add_help=False)
    flags.add_argument("--config-dir", "-cd", type=Path)
    own, others = flags.parse_known_args(arguments)
    keys = [f"+{a}" if a == override else a for a in others if "=" in a and not a.startswith("-")]
    if own.config_dir:
        keys.append(f"hydra.searchpath=['file://{own.config_dir.resolve()}']")
    if "." not in key and (group := key.lstrip("+")) not in presets.groups():
        known = dict.fromkeys([*presets.groups(), *Settings.declared()])
        return f"{override}: unknown key. {suggest(group, known)}"
    try:
        with hydra.initialize_config_dir(str(presets.CONF), version_base="1.3"):
            check_config(presets.resolved(hydra.compose("config", keys)))
    except InputError as error:
        if str(error).startswith(key.split(".")[0]):
            return str(error)
    except _CONFIG_ERRORS:
        pass
    return f"{override}: unknown key. If a class of your own takes it, write +{override}"
