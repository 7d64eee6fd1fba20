"""The config under which saved weights are used: a run's own, or one made for a model file."""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.cli import overrides
from runner.config.options import OptionError, Options, option
from runner.config.recipes import is_recipe, options_class
from runner.config.training import SINGLE_PROCESS
from runner.experiment import Launcher
from runner.store.provenance import Provenance
from runner.store.run_directory import RunDirectory


class WeightsChoice(Options):
    weights: str = option(
        "last", "`last`, `best`, `ema`, `best_ema`, or the path of a checkpoint or model file."
    )
    trust: bool = option(False, "Lets a model file import and run the classes of your own that it names.")

    def locate(self, path: Path) -> dict[str, str]:
        if (own := Path(self.weights).expanduser()).name != self.weights or own.suffix:
            return {"source": str(own.resolve()), "weights": "last"}
        return {"source": str(path), "weights": self.weights}

    def refuse_foreign_code(self, path: Path) -> None:
        """A run directory is trusted, as its config is. A model file may come from anywhere."""
        from runner.store.model_file import load

        if path.is_file() and not self.trust:
            try:
                load(path)
            except InputError as error:
                raise InputError(str(error).replace("Pass trust=True", "Add trust=true")) from None


def config_for(path: Path, keys: dict[str, Any], launcher: Launcher, scores: bool = True) -> dict[str, Any]:
    """In one process unless asked otherwise, holding as many samples at once as a rank did in training."""
    saved = _of_model_file(path) if path.is_file() else overrides.saved_config(RunDirectory(path))
    if "data.val" in keys and "data" not in keys and isinstance(data := saved.get("data"), dict):
        declared = options_class(data["_target_"])
        if "val" not in (declared.declared() if declared else data):
            problem = "this run's data has no such key. For files, add data=fields or data=atoms."
            raise OptionError("data.val", keys["data.val"], problem)
        data |= {key: None for key in ("num_val",) if key in data}  # That limit was for the run's own file.
    training = saved["training"]
    processes = 1 if path.is_file() else Provenance(RunDirectory(path)).record.get("processes", 1)
    per_rank = -(-training["batch_size"] // processes) if processes > 1 else None
    layout = {
        "processes": "auto" if launcher.cluster else 1,
        "micro_batch_size": training.get("micro_batch_size") or per_rank,
        "device": "auto",
        "compile": False,
        "compile_mode": "default",
        "activation_checkpointing": False,
        **SINGLE_PROCESS,
    }
    config = overrides.for_another_start(saved | {"training": training | layout}, keys)
    return _without_needless_training(config, keys, path.is_file(), scores)


def _of_model_file(path: Path) -> dict[str, Any]:
    from runner.store.model_file import read_model

    saved = read_model(path).branch(None, "export branch")
    usage = getattr(saved.build(), "usage", None)
    if usage is None:
        raise InputError(
            f"{path}: this model does not say what data it takes. Name its run, or use runner.load."
        )
    parts = {
        "optimizer": {"_target_": "runner.optim.Adam"},
        "schedule": {"_target_": "runner.optim.Constant"},
    }
    training = {"steps": 0, "batch_size": 1, "precision": "fp64" if saved.dtype == "float64" else "fp32"}
    # Nothing is written there.
    return {"run_dir": f"{path}.run", "model": saved.recipe, "training": training, **parts, **usage()}


def _without_needless_training(
    config: dict[str, Any], keys: Mapping[str, Any], is_file: bool, scores: bool
) -> dict[str, Any]:
    """Training data is read only where it is at hand, and gives a baseline or the held-out samples."""
    data = config.get("data")
    declared = (
        options_class(data["_target_"]) if data and is_recipe(data) and not config.get("tasks") else None
    )
    if not (data and declared and declared.without_training) or keys.get("data.train"):
        return config
    paths = {key: data.get(key) for key, (_, rules) in declared.declared().items() if rules.path}
    is_other = any(f"data.{key}" in keys for key in paths) or keys.get("data.val_window", "") is None
    is_at_hand = "data" not in keys and not is_file and _exists(data.get("train", data.get("path")))
    if is_at_hand and not (is_other and (not scores or data.get("val_fraction") or "path" in paths)):
        return config
    if not is_other and not _exists(data.get("val")):
        key = "data.path" if "path" in paths else "data.val"
        gone = "" if is_file or "data" in keys else " The run's own are no longer there."
        raise OptionError(key, None, f"give the files to use.{gone}")
    for key in keys:
        if key.partition(".")[0] == "model":
            raise OptionError(key, keys[key], "a saved model keeps its options. Leave this out.")
    lost = {key: None for key in ("val", "test") if paths.get(key) and f"data.{key}" not in keys and is_other}
    given = {key: data[key] for key in declared.without_training if f"data.{key}" in keys}
    return config | {"data": data | dict(declared.without_training) | lost | given}


def _exists(paths: Any) -> bool:
    if isinstance(paths, list | dict):
        return all(map(_exists, paths.values() if isinstance(paths, dict) else paths))
    if not isinstance(paths, str) or paths == "???":
        return False
    start = paths.partition("#")[0]
    return "://" in paths or any(Path(p).exists() or glob.glob(p, recursive=True) for p in (paths, start))  # noqa: PTH207
