"""Lists and composes the built-in config groups, and registers the resolvers that they use."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial, reduce
from operator import getitem
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from runner.base.errors import InputError, suggest
from runner.base.secrets import masked, with_public_values, written_secrets
from runner.cli import help_text
from runner.cli.arguments import own_conf
from runner.cli.sources import CONF, PRESETS, SWEEPS, register_sources
from runner.experiment.launcher import folder_name
from runner.store.upgrade import upgraded_if_saved

_STAND_IN = re.compile(r"__env_(\w+?)_env__")


def groups() -> dict[str, list[str]]:
    """Returns the names of the options of each config group: the built-in ones, and those in `./conf`."""
    folders = sorted(path for path in CONF.iterdir() if path.is_dir() and path.name not in ("sizes", "hydra"))
    folders.append(PRESETS / SWEEPS)
    own = own_conf() or CONF
    return {
        folder.name: sorted(
            {path.stem for each in (folder, own / folder.name) for path in each.glob("*.yaml")}
        )
        for folder in folders
    }


def _by_class(part: str, choices: Any, *, _root_: DictConfig) -> Any:
    """Resolves `${by_PART:{...}}` to the entry for the class name of that part, or else to `default`."""
    target = OmegaConf.select(_root_, f"{part}._target_", default="")
    return choices.get(target.rpartition(".")[2], choices["default"])


def _if_pretrained(then: Any, otherwise: Any, *, _root_: DictConfig) -> Any:
    """Resolves `${if_pretrained:A,B}` to A if the run has `init_from` or a `model.pretrained`, else to B."""
    models = ["model", *(f"tasks.{name}.model" for name in _root_.get("tasks") or ())]
    keys = ["init_from", *(f"{model}.pretrained" for model in models)]
    return then if any(OmegaConf.select(_root_, key) for key in keys) else otherwise


def _masking(record: logging.LogRecord) -> bool:
    record.msg, record.args = masked(record.getMessage()), None
    return True


def register(commands: Mapping[str, str] | None = None) -> None:
    """Prepares Hydra to compose this package's configs. `commands` has the summaries that `--help` lists."""
    register_sources()
    # Optuna's sweeper logs the URL of its database.
    logging.getLogger("hydra_plugins.hydra_optuna_sweeper._impl").addFilter(_masking)
    OmegaConf.register_new_resolver("folder_name", folder_name, replace=True, use_cache=True)
    for part in ("optimizer", "model"):
        OmegaConf.register_new_resolver(f"by_{part}", partial(_by_class, part), replace=True)
    OmegaConf.register_new_resolver("if_pretrained", _if_pretrained, replace=True)
    texts = {"groups": help_text.group_list(groups()), "commands": help_text.command_list(commands or {})}
    for name, text in texts.items():
        OmegaConf.register_new_resolver(name, lambda text=text: text, replace=True)


def resolved(config: DictConfig) -> dict[str, Any]:
    """Returns a job's config as plain data, with its interpolations resolved and without `hydra`.

    A secret from the environment stays a reference, `${oc.env:NAME}`.
    """
    job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    try:
        with _environment_read_by(partial(_noting_name, names := list[str]())):
            plain: Any = OmegaConf.to_container(job, resolve=True)
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    if names:
        with _environment_read_by(_stand_in):
            plain = _with_references(plain, job, [])
    return upgraded_if_saved(plain)


@contextmanager
def _environment_read_by(resolver: Callable[..., Any]) -> Iterator[None]:
    OmegaConf.register_new_resolver("oc.env", resolver, replace=True)
    try:
        yield
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def _noting_name(names: list[str], name: str, *default: Any) -> Any:
    names.append(name)
    return oc.env(name, *default)


def _stand_in(name: str, *default: Any) -> Any:
    """Resolves a variable to a word that holds its name. Unlike a reference, that is not resolved again."""
    return f"__env_{name}_env__" if name in os.environ and name.isidentifier() else oc.env(name, *default)


def _with_references(plain: Any, job: DictConfig, path: list[Any]) -> Any:
    """Takes the resolved value at `path` of `job`, and puts references in place of the secrets in it."""
    if isinstance(plain, dict):
        return {key: _with_references(item, job, [*path, key]) for key, item in plain.items()}
    if isinstance(plain, list):
        return [_with_references(item, job, [*path, index]) for index, item in enumerate(plain)]
    if isinstance(plain, str):
        # Another resolver may have computed with the value. The result is then no plain reference.
        with suppress(OmegaConfBaseException, LookupError, TypeError):
            marked: Any = reduce(getitem, path, job)
            if marked != plain and _STAND_IN.sub(lambda found: os.environ[found[1]], marked) == plain:
                return with_public_values(".".join(map(str, path)), _STAND_IN.sub(r"${oc.env:\1}", marked))
    return plain


def refuse_secrets_in_sweep(config: DictConfig) -> None:
    """Refuses a sweep with a password or token written out in it, since Hydra prints and stores its keys."""
    if keys := list(written_secrets(OmegaConf.to_container(config))):
        name = next((key for key in keys if not key.startswith("hydra.")), "The command")
        raise InputError(
            f"{name} holds a password or token, which a sweep would store. Put the secret into an "
            "environment variable, and write ${oc.env:NAME} in its place."
        )


def compose_option(group: str, option: str) -> dict[str, Any]:
    """Returns what one option of a group, such as `sharding=zero2`, adds to a config."""
    if group in ("experiment", SWEEPS):
        raise InputError(
            f"{group}={option}: this cannot be chosen for a run that exists already. Give single keys, or "
            "groups such as optimizer=NAME."
        )
    if option not in groups()[group]:
        raise InputError(f"{group}={option}: no such option. {suggest(option, groups()[group])}")
    return resolved(composed(f"{group}/{option}", [], own_conf()))


def composed(name: str, overrides: Sequence[str], config_dir: Path | None) -> DictConfig:
    """Composes the config `name`, with its `hydra` section. A Hydra that is running stays as it is."""
    register()
    state = GlobalHydra.instance()
    running, state.hydra = state.hydra, None
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            if config_dir:  # This is what Hydra's own flag does.
                loader: Any = GlobalHydra.instance().config_loader()
                loader.get_search_path().prepend("command-line", f"file://{config_dir.resolve()}", "schema")
                loader.repository.initialize_sources(loader.get_search_path())
            return compose(name, list(overrides), return_hydra_config=True)
    finally:
        GlobalHydra.instance().hydra = running
