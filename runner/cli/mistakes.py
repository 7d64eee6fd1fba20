"""Turns Hydra's errors about a command line or a config file into messages that say what to do."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from runner.base.errors import InputError, suggest
from runner.cli import presets
from runner.cli.arguments import split_config_dir
from runner.cli.commands import COMMANDS
from runner.config.check import MISSING_HEADER, check_config
from runner.config.options import OptionError
from runner.config.settings import Settings

HYDRA_ERRORS = (HydraException, OmegaConfBaseException)
_EXTRA_OF_PLUGIN = {"optuna": "optuna", "submitit": "slurm"}
_NO_EXPERIMENT = (
    "\nThe default experiment generates its own data. For your files, add an experiment such as "
    "experiment=fields or experiment=atoms. `python -m runner --help` lists them."
)
_HYDRA_FLAGS = (
    *("help", "hydra-help", "version", "cfg", "resolve", "package", "run", "multirun", "shell-completion"),
    *("config-path", "config-name", "config-dir", "experimental-rerun", "info"),
)
_USUAL_NAMES = {
    **dict.fromkeys(("lr", "learning_rate", "start_lr"), "schedule.start_lr"),
    **dict.fromkeys(("epochs", "max_epochs", "num_epochs", "max_num_epochs"), "training.epochs"),
    **dict.fromkeys(("steps", "max_steps", "numb_steps"), "training.steps"),
    **dict.fromkeys(("r_max", "cutoff"), "model.rcut"),
    "batch_size": "training.batch_size",
    "weight_decay": "optimizer.weight_decay",
}
"""Our keys, by the names that other trainers give them."""


def refuse_flags(arguments: Sequence[str]) -> None:
    """Raises an `InputError` for a setting that is written as a flag, such as `--epochs 3`."""
    for name in (each[2:].partition("=")[0] for each in arguments if each.startswith("--")):
        if not any(flag.startswith(name) for flag in _HYDRA_FLAGS):
            key = _USUAL_NAMES.get(name.replace("-", "_"), "training.steps")
            raise InputError(
                f"--{name}: no such flag. A setting is written key=value, such as {key}=VALUE. "
                "See `python -m runner --help`."
            )


def check_composed(config: dict[str, Any], choices: Mapping[str, str]) -> Settings:
    """Checks a config like `check_config`, given the option that Hydra chose for each group.

    If an experiment spells out its own `_target_`, Hydra merges the keys of the group's option into it. An
    error about such a key then says where it came from.
    """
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


def explain_hydra_error(error: Exception, arguments: list[str], own_keys: Collection[str] = ()) -> str:
    """Returns a short message for an error that Hydra raised while it composed the command's `arguments`."""
    message = str(error).strip()
    if isinstance(error, MissingConfigException) and (missing := error.missing_cfg_file):
        if error.options:
            return _explain_missing_option(missing, error.options)
        if missing.startswith("options/"):
            return f"/{missing}: that _target_ has no options_class, so it has no defaults."
    if isinstance(error, OverrideParseException):
        if "=" not in error.override:
            return (
                f"'{error.override}' is neither key=value nor a command. "
                f"{suggest(error.override, COMMANDS)} See `python -m runner --help`."
            )
        key, _, value = error.override.partition("=")
        return (
            f"Hydra cannot read {error.override}. Quote a value with unusual characters: \"{key}='{value}'\""
        )
    if unknown := re.match(r"Could not override '(.*)'\.\nTo append to your config use \+(.*)", message):
        key, override = unknown.groups()
        if (usual := _USUAL_NAMES.get(re.sub(r"^(optimizer|schedule|training)\.", "", key), key)) != key:
            return f"{override}: unknown key. Did you mean '{usual}'?"
        hint = _NO_EXPERIMENT if key.startswith("data.") and not _chooses_data(arguments) else ""
        return _explain_unknown_key(key, override, arguments, own_keys) + hint
    if "Could not override '" in message and "@experiment" in message:
        return MISSING_HEADER
    if error.__cause__:
        message += f"\n{error.__cause__}"
    return "\n".join(message.split("\n\nConfig search path")[0].splitlines()[:8])


def _chooses_data(arguments: Sequence[str]) -> bool:
    """Tells whether a command line chooses other data than the default experiment's."""
    choices = ("experiment=", "data=", "multirun_sweeps=", "--config-path", "-cp", "--config-name", "-cn")
    return any(each.lstrip("+").startswith(choices) for each in arguments)


def _explain_missing_option(config_file: str, valid: Sequence[str]) -> str:
    group, _, choice = config_file.rpartition("/")
    if group.startswith("hydra/") and (extra := _EXTRA_OF_PLUGIN.get(choice.partition("_")[0])):
        return f"{group}={choice} needs an extra. In the project's folder, run: pip install '.[{extra}]'"
    own_folder = "Your own options are read from ./conf, or from --config-dir FOLDER."
    return f"{group}={choice}: no such option. {suggest(choice, valid)} {own_folder}"


def _explain_unknown_key(key: str, override: str, arguments: list[str], own_keys: Collection[str]) -> str:
    """Returns the message for a key that the config lacks.

    Hydra knows only that the key is absent. With the key added, the config check finds the nearest valid one.
    """
    if "." not in key and (group := key.lstrip("+")) not in presets.groups():
        known = dict.fromkeys([*own_keys, *presets.groups(), *Settings.declared()])
        return f"{override}: unknown key. {suggest(group, known)}"
    config_dir, overrides = split_config_dir(arguments)
    overrides = [f"+{each}" if each == override else each for each in overrides if "=" in each]
    try:
        check_config(presets.resolved(presets.composed("config", overrides, config_dir)))
    except InputError as error:
        if str(error).startswith(key.split(".")[0]):
            return str(error)
    except HYDRA_ERRORS:
        pass
    return f"{override}: unknown key. If a class of your own takes it, write +{override}"
