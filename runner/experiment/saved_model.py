"""Chooses the saved weights for `evaluate`, `predict` and `export`, and the config to use them under."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.base.errors import InputError, suggest
from runner.base.paths import find_paths
from runner.base.secrets import REFERENCE
from runner.config.check import check_config
from runner.config.options import OptionError, option
from runner.config.overrides import Overrides, for_another_start
from runner.config.recipes import is_recipe, options_class
from runner.config.settings import Settings
from runner.config.training import SINGLE_PROCESS
from runner.experiment.launcher import Launcher, reopen
from runner.experiment.run_code import CodeChoice, code_for_run
from runner.store.code_copy import CodeCopy
from runner.store.code_import import Code
from runner.store.stored_run import StoredRun

if TYPE_CHECKING:
    from runner.contracts import Purpose


class WeightsChoice(CodeChoice):
    """Holds the options that all commands on a saved model have."""

    weights: str = option(
        "last",
        "The weights to use: `last`, `best`, `ema`, `best_ema`, or the path of a checkpoint or model file.",
    )
    trust: bool = option(
        False,
        "Allows a model file that names custom classes. Loading it runs their code, so you must trust the "
        "file.",
    )

    def locate(self, path: Path) -> dict[str, str]:
        """Returns a job's arguments `source` and `weights`, given the run or model file at `path`."""
        named = Path(self.weights).expanduser()
        if named.name != self.weights or named.suffix:
            return {"source": str(named.resolve()), "weights": "last"}
        return {"source": str(path), "weights": self.weights}

    def code_for(self, path: Path) -> Code:
        """Returns the code for the run, checkpoint or model file at `path`, and prints what differs today."""
        from runner.store.model_file import read_model, refuse_edited_code

        if path.is_file() and not self.trust:
            return Code({})
        run = StoredRun(CodeCopy.of_weights(path).folder)
        if run.path.is_file() and self.code == "saved":
            refuse_edited_code(path, read_model(path))
        config = reopen(run) if run.config_file.exists() else {}
        source = Path(self.locate(path)["source"])
        is_other_run = CodeCopy.of_weights(source).folder != run.path
        # The command names `weights` only as data, so another run's code needs the user's trust.
        if is_other_run and self.code == "saved" and not self.trust:
            _refuse_other_code(CodeCopy.of_weights(source), CodeCopy(run.path))
        return code_for_run(run, config, self.code, source if self.trust else None)

    def refuse_untrusted_code(self, path: Path) -> None:
        """Refuses a model file that names custom classes, unless `trust` is set.

        A model file may come from anywhere. A run directory is trusted, as any config is.
        """
        from runner.store.model_file import load

        if path.is_file() and not self.trust:
            try:
                load(path)
            except InputError as error:
                raise InputError(str(error).replace("Pass trust=True", "Add trust=true")) from None


def _refuse_other_code(theirs: CodeCopy, ours: CodeCopy) -> None:
    """Refuses weights from a run that has other versions of the user's modules than the command's run."""
    then, now = theirs.checksums(), ours.checksums()
    if changed := [name for name in then if now.get(name, then[name]) != then[name]]:
        raise InputError(
            f"weights: {theirs.folder} was trained with other versions of {', '.join(changed)} than "
            f"{ours.folder}. Add trust=true to run those, or code=current for today's files."
        )


def output_folder(path: Path, name: str) -> Path:
    """Returns where results go by default: inside a run, or in the working directory for a model file."""
    return Path(name) if path.is_file() else path / name


def in_one_process(command: str, config: dict[str, Any]) -> Settings:
    """Checks the config of a command that cannot use several processes."""
    if config["training"]["processes"] != 1:
        raise InputError(f"{command} runs in one process. Leave out training.processes and torchrun.")
    return check_config(config)


def config_for(path: Path, keys: Overrides, launcher: Launcher, purpose: "Purpose | None") -> dict[str, Any]:
    """Returns the config for using the run or model file at `path`, with the command's `keys` applied.

    Unless the keys say otherwise, the job has one process, which holds as many samples at once as one rank
    did in training. `purpose` is None for a job that opens no data.
    """
    if path.is_file():
        saved, processes = _config_of_model_file(path), 1
    else:
        saved, processes = reopen(StoredRun(path)), StoredRun(path).provenance.get("processes", 1)
    if "data.val" in keys and "data" not in keys and isinstance(data := saved.get("data"), dict):
        declared = options_class(data["_target_"])
        if "val" not in (declared.declared() if declared else data):
            problem = "this run's data has no such key. For files, add data=fields or data=atoms."
            raise OptionError("data.val", keys["data.val"], problem)
        if "num_val" in data:
            data["num_val"] = None  # That limit was for the run's own file.
    training = saved["training"]
    samples_per_rank = -(-training["batch_size"] // processes) if processes > 1 else None
    layout = {
        "processes": "auto" if launcher.cluster else 1,
        "micro_batch_size": training.get("micro_batch_size") or samples_per_rank,
        "device": "auto",
        "compile": False,
        "compile_mode": "default",
        "activation_checkpointing": False,
        **SINGLE_PROCESS,
    }
    sources = {} if "data" in keys else _sources_with_a_path(saved.get("data") or {})
    if sources:
        _refuse_keys_without_a_source(keys, saved["data"]["sources"], sources)
    config = for_another_start(saved | {"training": training | layout}, keys)
    if not purpose or config.get("tasks") or not is_recipe(config.get("data")):
        return config
    has_runs_data = "data" not in keys and not path.is_file()
    if sources:
        data = _with_named_sources(config["data"], keys, has_runs_data, purpose)
    else:
        data = _without_unneeded_training_data(config["data"], "data", keys, has_runs_data, purpose)
    if data is not config["data"]:
        _refuse_model_keys(config["model"], keys)
    return config | {"data": data}


def _config_of_model_file(path: Path) -> dict[str, Any]:
    """Makes a config around a model file, with the data and the loss that the model itself names."""
    from runner.contracts import SelfDescribing
    from runner.store.model_file import read_model

    saved = read_model(path).branch(None, "export branch")
    model = saved.build()
    if not isinstance(model, SelfDescribing):
        raise InputError(
            f"{path}: this model does not say what data it takes. Give its run directory instead, or open "
            "the file with runner.load."
        )
    return {
        "run_dir": f"{path}.run",  # Nothing is written there.
        "model": saved.recipe,
        "training": {
            "steps": 0,
            "batch_size": 1,
            "precision": "fp64" if saved.dtype == "float64" else "fp32",
        },
        "optimizer": {"_target_": "runner.optim.Adam"},
        "schedule": {"_target_": "runner.optim.Constant"},
        **model.usage(),
    }


def _sources_with_a_path(data: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those sources of a mix whose splits all come from one `path`."""
    sources = data["sources"] if data.get("_target_") == "runner.data.Mix" else {}
    return {name: source for name, source in sources.items() if "path" in _paths_of(source)}


def _path_keys(sources: Iterable[str]) -> str:
    return " or ".join(f"data.sources.{name}.path=FILE" for name in sources)


def _refuse_keys_without_a_source(keys: Overrides, known: Iterable[str], with_path: Iterable[str]) -> None:
    """Refuses `data.path` for a mix, and the keys of a source that is not among the `known` ones."""
    if "data.path" in keys:
        problem = f"this model has several sources. Give {_path_keys(with_path)}."
        raise OptionError("data.path", keys["data.path"], problem)
    for key in keys:
        name = key.removeprefix("data.sources.").partition(".")[0]
        if key.startswith("data.sources.") and name not in known:
            raise OptionError(key, keys[key], f"the model has no such source. {suggest(name, known)}")


def _with_named_sources(
    mix: dict[str, Any], keys: Overrides, has_runs_data: bool, purpose: "Purpose"
) -> dict[str, Any]:
    """Keeps the sources of a mix for which the command names other data, if it does so for any.

    A run is still evaluated on all its sources, whose files may only have moved.
    """
    if has_runs_data and purpose == "scoring":
        return mix
    named = {
        name: _without_unneeded_training_data(source, f"data.sources.{name}", keys, has_runs_data, purpose)
        for name, source in _sources_with_a_path(mix).items()
        if _asks_for_other_data(source, f"data.sources.{name}", keys)
    }
    if not named and not has_runs_data:
        raise InputError(f"Give the files to use, for one source or more: {_path_keys(mix['sources'])}.")
    return {"_target_": mix["_target_"], "sources": named} if named else mix


def _paths_of(data: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of a data config's options that are paths."""
    declared = options_class(data["_target_"])
    return {
        key: data.get(key)
        for key, (_, rules) in (declared.declared() if declared else {}).items()
        if rules.path
    }


def _asks_for_other_data(data: Mapping[str, Any], prefix: str, keys: Overrides) -> bool:
    """Tells whether the command's `keys` name other files for the data config at `prefix`."""
    return (
        any(f"{prefix}.{key}" in keys for key in _paths_of(data))
        or keys.get(f"{prefix}.val_window", "") is None
    )


def _without_unneeded_training_data(
    data: dict[str, Any], prefix: str, keys: Overrides, has_runs_data: bool, purpose: "Purpose"
) -> dict[str, Any]:
    """Takes the training split out of the data config at `prefix`, if its class and the job allow that.

    The run's training data stays if it still exists, and gives a baseline or the held-out samples.
    """
    declared = options_class(data["_target_"])
    if keys.get(f"{prefix}.train") or not (declared and declared.without_training):
        return data
    paths, asks_for_other_data = _paths_of(data), _asks_for_other_data(data, prefix, keys)
    if has_runs_data and _exists(data.get("train", data.get("path"))):
        if not asks_for_other_data:
            return data
        if purpose == "scoring" and "path" not in paths:
            # Other validation files replace the held-out share. The job still keeps it out of `train`.
            return data | {"val_fraction": 0.0} if data.get("val_fraction") and data.get("val") else data
    if not asks_for_other_data and not _exists(data.get("val")):
        gone = " The run's own data files are no longer there." if has_runs_data else ""
        raise OptionError(
            f"{prefix}.{'path' if 'path' in paths else 'val'}", None, f"give the files to use.{gone}"
        )
    changes = dict(declared.without_training)
    if asks_for_other_data:
        changes |= {split: None for split in ("val", "test") if paths.get(split)}
    return data | {key: value for key, value in changes.items() if f"{prefix}.{key}" not in keys}


def _refuse_model_keys(model: Mapping[str, Any], keys: Overrides) -> None:
    """Refuses the command's keys for a model that is built from its file, but for the `adjustable` ones."""
    declared = options_class(model["_target_"]) if is_recipe(model) else None
    for key in keys:
        section, _, name = key.partition(".")
        if section == "model" and not (declared and name in declared.adjustable):
            raise OptionError(key, keys[key], "a saved model keeps its options. Leave this out.")


def _exists(paths: Any) -> bool:
    """Tells whether all files that a data key names exist. A URL counts as existing."""
    if isinstance(paths, list | dict):
        return all(map(_exists, paths.values() if isinstance(paths, dict) else paths))
    if not isinstance(paths, str) or paths == "???":
        return False
    if "://" in paths or REFERENCE.match(paths):
        return True
    # What follows a # may select a part of the file.
    return any(find_paths(paths[:end]) for end, mark in enumerate(f"{paths}#") if mark == "#")
