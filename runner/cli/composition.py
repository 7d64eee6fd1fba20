"""Offers `runner.compose`, which gives a Python program the config that a command line would give."""

from pathlib import Path
from typing import Any

from hydra.types import RunMode

from runner.base.errors import InputError
from runner.cli import mistakes, presets
from runner.cli.arguments import adapted, split_config_dir
from runner.cli.given import with_given_options

_NO_SWEEPS = "runner.compose gives one config. Leave out the sweep, and loop over its values."


def compose(*overrides: str, config_dir: str | Path | None = None) -> dict[str, Any]:
    """Builds the config that `python -m runner OVERRIDES` would train with.

    Pass the result to `runner.run` or `runner.start`. It is a plain dict, so you can edit it first.

    Args:
        *overrides: Each is one string `key=value`, written as on the command line.
        config_dir: Your own config folder, as with `--config-dir`. The default is `./conf`, if that exists.

    Returns:
        The config as nested dicts and lists, with all interpolations resolved.

    Raises:
        InputError: If an override names an unknown key or option, or describes a sweep.

    Example:
        ```python
        import runner

        config = runner.compose("experiment=burgers", "training.steps=100")
        ```
    """
    for override in overrides:
        if not isinstance(override, str) or override.startswith("-"):
            raise InputError(
                f"runner.compose takes one string 'key=value' in each argument, not {override!r}."
            )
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
