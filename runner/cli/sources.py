"""Tells Hydra where configs are: in YAML files, the sweep presets, and the defaults that options declare.

A source that replaces one of Hydra's must have the same class name, or Hydra refuses it in a cluster
launcher's jobs.
"""

import io
import re
from pathlib import Path
from typing import Self

import yaml
from hydra._internal.core_plugins import file_config_source, structured_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.base.errors import InputError
from runner.base.yaml_text import read_yaml_text
from runner.config.recipes import options_class
from runner.config.settings import Settings
from runner.store.run_directory import to_yaml
from runner.store.stored_run import StoredRun

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the preset folders inside the package, and a checkout has them beside it.
PRESETS = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF = PRESETS / "conf"
SWEEPS = "multirun_sweeps"


class FileConfigSource(file_config_source.FileConfigSource):
    """Hydra's file source, with limits on size, errors that name the file, and a run's config upgraded."""

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.exists():
            raise ConfigLoadError(f"Config not found : {path}")
        if path.is_relative_to(CONF) or path.is_relative_to(PRESETS / SWEEPS):
            _refuse_hidden_file(path, path.relative_to(self.path))
        run = StoredRun(path.parent)
        is_saved_config = path.name == run.config_file.name and run.provenance_file.exists()
        # The run may have been moved from the folder that its config names.
        text = to_yaml(run.config | {"run_dir": str(run.path)}) if is_saved_config else read_yaml_text(path)
        try:
            config = OmegaConf.load(io.StringIO(text))
            header = self._get_header_dict(_without_markers(text))
        except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a valid config: {' '.join(str(error).split())[:400]}") from error
        return ConfigResult(self.provider, self.full_path(), config, header)


def _refuse_hidden_file(built_in: Path, name: Path) -> None:
    """Refuses a different file of the user's with the name of a built-in option, which Hydra would prefer."""
    hydra = GlobalHydra.instance()
    for source in hydra.config_loader().get_sources() if hydra.is_initialized() and name.parent.name else ():
        own = Path(source.path, name)
        if source.scheme() == "file" and own.is_file() and own.read_bytes() != built_in.read_bytes():
            choice = f"{name.parent}={name.stem}"
            raise InputError(
                f"{choice} is built in, so {own} would not be read. Give your file another name."
            )


def _without_markers(text: str) -> str:
    """Removes a leading `---`. Hydra's `# @package` header ends at the first line that is no comment."""
    return re.sub(r"\A(?:\s*(?:#(?!\s*@)|%YAML).*\n)*\s*---", "", text)


class StructuredConfigSource(structured_config_source.StructuredConfigSource):
    """Hydra's source for its config store. It is shared, and not copied for each composition."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


class SweepSource(FileConfigSource):
    """Offers only `multirun_sweeps` out of a folder that, in a checkout, holds the whole project."""

    @staticmethod
    def scheme() -> str:
        return "sweeps"

    def is_group(self, config_path: str) -> bool:
        return config_path.strip("/") in ("", SWEEPS)

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith(f"{SWEEPS}/") and super().is_config(config_path)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return [name for name in super().list(config_path, results_filter) if config_path or name == SWEEPS]


class DefaultsSource(ConfigSource):
    """Offers the config `options/<_target_>`, with the defaults that the target's options class declares."""

    @staticmethod
    def scheme() -> str:
        return "defaults"

    def load_config(self, config_path: str) -> ConfigResult:
        config = OmegaConf.create(self._defaults(config_path))
        return ConfigResult(self.provider, self.full_path(), config, {"package": None})

    def is_group(self, config_path: str) -> bool:
        return False

    def is_config(self, config_path: str) -> bool:
        return bool(self._defaults(config_path))

    def available(self) -> bool:
        return True

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []

    @staticmethod
    def _defaults(config_path: str) -> dict[str, object]:
        group, _, name = config_path.removesuffix(".yaml").partition("/")
        if (group, name) == ("options", "settings"):
            return {key: value for key, value in Settings.defaults().items() if value != "???"}
        declared = options_class(name) if group == "options" else None
        return {"_target_": name, **declared.defaults()} if declared else {}


class _SearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("runner", f"{SweepSource.scheme()}://{PRESETS}")
        search_path.append("runner", f"{DefaultsSource.scheme()}://")


def register_sources() -> None:
    """Installs these sources in Hydra."""
    Plugins.instance().register(_SearchPath)
    for source in (FileConfigSource, StructuredConfigSource, SweepSource, DefaultsSource):
        SourcesRegistry.instance().types[source.scheme()] = source
    if optuna := ConfigStore.instance().repo["hydra"]["sweeper"].get("optuna.yaml"):
        # With Optuna's own default, one trial that diverges would end the whole search.
        optuna.node.max_failure_rate = 1.0
