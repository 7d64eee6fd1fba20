"""`runner.compose`, which gives a Python program the config that a command line would give."""

from pathlib import Path
from typing import Any

from hydra.types import RunMode

from runner.base.errors import InputError
from runner.cli import mistakes, presets
from runner.cli.arguments import adapted, split_config_dir
from runner.cli.given import with_given_options

_NO_SWEEPS = "runner.compose gives one config. Leave out the sweep, and loop over its values."


def compose(*overrides: str, config_dir: str | Path | None = None) -> dict[str, Any]:
    """Returns the config of `python -m runner OVERRIDES` as plain data, for `runner.start` or `runner.run`.

    Each override is one `key=value` in Hydra's grammar. `config_dir` is your own config folder, as
    `--config-dir` is. By default it is `./conf`, if that exists.
    """
    for override in overrides:
        if not isinstance(override, str) or override.startswith("-"):
            raise InputError(f"runner.compose takes one text 'key=value' in each argument, not {override!r}.")
    if config_dir is not None and not Path(config_dir).expanduser().is_dir():
        raise InputError(f"config_dir={config_dir}: there is no such folder in {Path.cwd()}.")
    flags = [] if config_dir is None else ["--config-dir", str(Path(config_dir).expanduser())]
    arguments = adapted([*flags, *overrides])
    folder, for_hydra = split_config_dir(arguments)
    try:
        composed = presets.composed("config", for_hydra, folder)
    except mistakes.HYDRA_ERRORS as error:
        if "Ambiguous value" in str(error):
            raise InputError(f"{_NO_SWEEPS} A list is written [a,b].") from None
        raise InputError(mistakes.explain_hydra_error(error, arguments)) from None
    if composed.hydra.mode == RunMode.MULTIRUN:
        raise InputError(_NO_SWEEPS)
    config = with_given_options(presets.resolved(composed), composed.hydra)
    if config.get("run_dir") is None and composed.hydra.run.dir != ".":
        config["run_dir"] = composed.hydra.run.dir
    return config
