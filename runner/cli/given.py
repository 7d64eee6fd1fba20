"""Lets the keys that a command gives itself take precedence over those that a preset supplies."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from runner.base.yaml_text import read_yaml_text
from runner.config.binding import model_keys, with_changes_allowed
from runner.config.overrides import keys_of

_LENGTHS = ("steps", "samples", "tokens", "epochs")
"""The keys of `training` that set a run's length. The first that has a value decides."""


def with_given_options(config: dict[str, Any], hydra_config: Any) -> dict[str, Any]:
    """Returns a composed config, adjusted for the keys that its command line gives."""
    config = _with_given_length(config, keys_of(hydra_config.overrides.task))
    return _with_given_model_options(config, hydra_config)


def _with_given_length(config: dict[str, Any], given: set[str]) -> dict[str, Any]:
    """Drops a preset's length if the command gives one in another unit, such as `training.epochs`."""
    training = config.get("training")
    if not isinstance(training, dict):
        return config
    chosen = [key for key in _LENGTHS if f"training.{key}" in given and training.get(key) is not None]
    if not chosen:
        return config
    dropped = [key for key in _LENGTHS[: _LENGTHS.index(chosen[0])] if key in training]
    return config | {"training": training | dict.fromkeys(dropped)}


def _with_given_model_options(config: dict[str, Any], hydra_config: Any) -> dict[str, Any]:
    """Adds the model options that the command gives to `init.may_change`, if the config has an `init_from`.

    Those are the command line's, and those of a config file that sets `init_from` itself. Any other file may
    have served the pretrained run as well, whose command line then changed its values.
    """
    if not config.get("init_from"):
        return config
    # A sweep's planner composes once for several jobs, but their keys are the same.
    keys = sorted(keys_of(hydra_config.overrides.task) - {"model"})
    for content in _chosen_files(hydra_config):
        if isinstance(content, dict) and content.get("init_from"):
            keys += model_keys(content)
    return with_changes_allowed(config, keys)


def _chosen_files(hydra_config: Any) -> Iterator[Any]:
    """Yields the content of the primary config and of the experiment's file."""
    runtime = hydra_config.runtime
    folders = [Path(source.path) for source in runtime.config_sources if source.schema == "file"]
    for name in (hydra_config.job.config_name, f"experiment/{runtime.choices.get('experiment')}"):
        paths = (folder / f"{str(name).removesuffix('.yaml')}.yaml" for folder in folders)
        if path := next(filter(Path.is_file, paths), None):
            yield yaml.safe_load(read_yaml_text(path))
