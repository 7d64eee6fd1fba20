"""Chooses the saved weights for `evaluate`, `predict` and `export`, and the config to use them under."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.base.errors import InputError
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
    """The options that all commands on a saved model have."""

    weights: str = option(
        "last", "Which weights: `last`, `best`, `ema`, `best_ema`, or the path of a checkpoint or model file."
    )
    trust: bool = option(False, "Lets a model file import and run the custom classes that it names.")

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
    config = for_another_start(saved | {"training": training | layout}, keys)
    has_runs_data = "data" not in keys and not path.is_file()
    return _without_unneeded_training_data(config, keys, has_runs_data, purpose) if purpose else config


def _config_of_model_file(path: Path) -> dict[str, Any]:
    """Makes a config around a model file, with the data and the loss that the model itself names."""
    from runner.contracts import SelfDescribing
    from runner.store.model_file import read_model

    saved = read_model(path).branch(None, "export branch")
    model = saved.build()
    if not isinstance(model, SelfDescribing):
        raise InputError(
            f"{path}: this model does not say what data it takes. Name its run, or use runner.load."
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


def _without_unneeded_training_data(
    config: dict[str, Any], keys: Overrides, has_runs_data: bool, purpose: "Purpose"
) -> dict[str, Any]:
    """Takes the training split out of the config, if the data class allows it and the job can do without.

    The run's training data stays if it still exists, and gives a baseline or the held-out samples.
    """
    data: Any = config.get("data")
    if config.get("tasks") or not is_recipe(data) or keys.get("data.train"):
        return config
    declared = options_class(data["_target_"])
    if not (declared and declared.without_training):
        return config
    paths = {key: data.get(key) for key, (_, rules) in declared.declared().items() if rules.path}
    asks_for_other_data = (
        any(f"data.{key}" in keys for key in paths) or keys.get("data.val_window", "") is None
    )
    if has_runs_data and _exists(data.get("train", data.get("path"))):
        splits_share_files = data.get("val_fraction") or "path" in paths
        if not asks_for_other_data or (purpose == "scoring" and not splits_share_files):
            return config
    if not asks_for_other_data and not _exists(data.get("val")):
        gone = " The run's own are no longer there." if has_runs_data else ""
        raise OptionError(
            "data.path" if "path" in paths else "data.val", None, f"give the files to use.{gone}"
        )
    for key in keys:
        if key.partition(".")[0] == "model":
            raise OptionError(key, keys[key], "a saved model keeps its options. Leave this out.")
    changes = dict(declared.without_training)
    if asks_for_other_data:
        changes |= {split: None for split in ("val", "test") if paths.get(split)}
    return config | {
        "data": data | {key: value for key, value in changes.items() if f"data.{key}" not in keys}
    }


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
