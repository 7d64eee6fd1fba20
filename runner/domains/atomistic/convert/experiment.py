"""Converts a whole DeePMD-kit input: model, loss, data, schedule, optimizer and the run's length."""

import re
from pathlib import Path

from runner.base.errors import InputError
from runner.contracts import Recipe
from runner.domains.atomistic.config.deepmd_input import Section, read_document
from runner.domains.atomistic.convert.parts import (
    LOSSES,
    convert_chances,
    convert_loss,
    convert_model,
    merge_training,
    split_models,
)
from runner.domains.atomistic.model.family import ImportedModel

Converted = tuple[dict[str, str | None], Recipe]
"""The choices of config groups, and the config."""

WARMUP = ("warmup_steps", "warmup_ratio", "warmup_start_factor")
SCHEDULES = {
    "exp": ("exp", ("decay_steps", "decay_rate", "smooth")),
    "cosine": ("cosine", ()),
    "wsd": ("wsd", ("decay_phase_ratio", "decay_type")),
}
ADAM = ("adam_beta1", "adam_beta2", "weight_decay")
MUON = (*ADAM, "momentum", "lr_adjust", "lr_adjust_coeff")
OPTIMIZERS = {
    "Adam": ("adam", ADAM),
    "AdamW": ("adamw", ADAM),
    "AdaMuon": ("ada_muon", MUON),
    "HybridMuon": ("hybrid_muon", (*MUON, "muon_mode", "enable_gram", "magma_muon")),
    "LKF": (
        "lkf",
        ("kf_blocksize", "kf_start_pref_e", "kf_limit_pref_e", "kf_start_pref_f", "kf_limit_pref_f"),
    ),
}
TRAINING = {
    "numb_steps": "steps",
    "numb_epoch": "epochs",
    "gradient_max_norm": "max_grad_norm",
    "zero_stage": "zero_stage",
    "enable_tf32": "tf32",
}
USUAL_EMA_DECAY = 0.999


def convert_deepmd(path: Path) -> tuple[Recipe, list[str]]:
    """Returns a Hydra experiment for a DeePMD input, and a line for each option that is not carried over.

    Relative paths are taken from the input's folder.
    """
    document = read_document(path)
    try:
        root = Section(document)
        return _convert(root, path.absolute().parent), root.notes
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _convert(root: Section, folder: Path) -> Recipe:
    training, model = root.section("training"), root.section("model")
    if "model_dict" in model.values:
        groups, config = _convert_tasks(root, model, training, folder)
    else:
        groups, config = _convert_parts(convert_model(model), root.section("loss"), training, folder)
    groups["optimizer"], config["optimizer"] = _convert_optimizer(root.section("optimizer"), training)
    groups["schedule"], config["schedule"] = _convert_schedule(root.section("learning_rate"), training)
    by_epochs = any("epochs" in task for task in config.get("tasks", {}).values())
    if not (by_epochs or {"numb_steps", "numb_epoch"} & training.values.keys()):
        raise InputError("training.numb_steps is missing.")
    config["training"] |= _convert_training(training)
    config |= _convert_reporting(training, config.pop("validation_frames")) | training.take_all(["seed"])
    for section in (training, root):
        section.close()
    defaults = [{f"override /{group}": name} for group, name in groups.items()]
    return {"defaults": defaults} | {key: value for key, value in config.items() if value != {}}


def _convert_parts(model: ImportedModel, loss: Section, data: Section, folder: Path) -> Converted:
    """Converts one task: its model, its loss, and the section that names its data."""
    groups: dict[str, str | None] = {"data": "atoms", "model": model.group}
    config: Recipe = {"model": model.options, "training": model.training}
    if "table" in (short_range := model.options.get("short_range", {})):
        short_range["table"] = _locate(short_range["table"], folder)
    groups["loss"], config["loss"] = convert_loss(loss)
    train, val = data.section("training_data"), data.section("validation_data")
    config["data"] = {"train": _systems(train, folder)} | train.take_all(["auto_prob", "sys_probs"])
    if "sys_probs" in config["data"]:
        config["data"].pop("auto_prob", None)
    if "systems" in val.values:
        config["data"]["val"] = _systems(val, folder)
    config["training"] |= _convert_batch(train)
    config["validation_frames"] = _validation_frames(val)
    for section in (train, val):
        section.close()
    return groups, config


def _convert_tasks(root: Section, model: Section, training: Section, folder: Path) -> Converted:
    """Converts an input with several tasks."""
    models, shared = split_models(model)
    losses, data = root.section("loss_dict"), training.section("data_dict")
    tasks, settings, frames = {}, {}, 1
    for name, imported in models.items():
        task_data = data.section(name)
        groups, parts = _convert_parts(imported, losses.section(name), task_data, folder)
        loss = LOSSES[str(groups["loss"])].__name__.removesuffix("Options")
        tasks[name] = {
            "model": imported.recipe | parts["model"],
            "loss": {"_target_": f"runner.domains.atomistic.{loss}", **parts["loss"]},
            "data": {"_target_": "runner.domains.atomistic.Atoms", **parts["data"]},
        }
        settings[name] = parts["training"]
        frames = max(frames, parts["validation_frames"])
        task_data.close()
    for section in (losses, data):
        section.close()
    convert_chances(training, tasks)
    config = {
        "tasks": tasks,
        "shared": shared,
        "training": merge_training(settings, tasks, training),
        "validation_frames": frames,
    }
    # The tasks' models are merged over the top-level one, so that must change none of their defaults.
    return {"data": None, "model": imported.plain_group, "loss": None}, config


def _locate(location: str, folder: Path) -> str:
    return str(folder / Path(location).expanduser())


def _systems(data: Section, folder: Path) -> list[str]:
    systems = data.take("systems")
    systems = [systems] if isinstance(systems, str) else systems
    if not (systems and isinstance(systems, list) and all(isinstance(system, str) for system in systems)):
        raise InputError(f"{data.key('systems')} must be a path or a list of paths.")
    return [_locate(system, folder) for system in systems]


def _convert_optimizer(optimizer: Section, training: Section) -> tuple[str, Recipe]:
    """Returns the optimizer's group and options, which an input may also keep under `training`."""
    if "opt_type" in training.values and "type" not in optimizer.values:
        group, keys = training.choose("opt_type", "Adam", OPTIMIZERS)
    else:
        group, keys = optimizer.choose("type", "Adam", OPTIMIZERS)
    options = training.take_all(keys) | optimizer.take_all(keys)
    optimizer.close()
    if group == "lkf":
        options["rule"] = "deepmd"
    return group, options


def _convert_schedule(section: Section, training: Section) -> tuple[str, Recipe]:
    group, keys = section.choose("type", "exp", SCHEDULES)
    options = training.take_all(WARMUP) | section.take_all(
        ["start_lr", "stop_lr", "stop_lr_ratio", *WARMUP, *keys]
    )
    section.close()
    defaults = {"start_lr": 1e-3}
    if "stop_lr_ratio" not in options:
        defaults["stop_lr"] = 1e-8
    return group, defaults | options


def _convert_training(training: Section) -> Recipe:
    given = training.take_all(TRAINING)
    decay = training.take("ema_decay", USUAL_EMA_DECAY)
    options = {TRAINING[key]: value for key, value in given.items() if value or key == "numb_steps"}
    if training.take("enable_ema"):
        options["ema_decay"] = decay
    if training.take("change_bias_after_training"):
        options["final_bias"] = "change"
    return options


def _validation_frames(val: Section) -> int:
    """Returns how many frames `numb_btch` batches hold at most. A size in atoms counts as frames."""
    batches, size = val.take("numb_btch", 1), val.take("batch_size", "auto")
    sizes = [int(number) for number in re.findall(r"\d+", str(size))] or [32]
    if not isinstance(batches, int):
        raise InputError(f"{val.key('numb_btch')} must be a whole number.")
    return max(batches * max(sizes), 1)


def _convert_batch(data: Section) -> Recipe:
    size = data.take("batch_size", "auto")
    if isinstance(size, list) and size and all(isinstance(entry, int) for entry in size):
        if len(set(size)) > 1:
            data.note("batch_size", f"all systems share one batch size, here {max(size)}.")
        size = max(size)
    if isinstance(size, int | float):
        return {"batch_size": size}
    rule = re.fullmatch(r"(auto|max|filter|mixed|mix):(\d+)", "auto:32" if size == "auto" else str(size))
    if rule is None:
        raise InputError(f"{data.key('batch_size')}={size} is not a batch size.")
    if rule[1] == "mixed":
        return {"batch_size": int(rule[2])}
    if rule[1] != "mix":
        kept = "; larger frames are kept" if rule[1] == "filter" else ""
        data.note(
            "batch_size", f"a batch takes frames of any system up to {rule[2]} atoms, and at least one{kept}."
        )
    return {"batch_tokens": int(rule[2])}


def _convert_reporting(training: Section, validation_frames: int) -> Recipe:
    every_steps = training.take("disp_freq", 1000)
    return {
        "logging": {"every_steps": every_steps} | training.take_all(["tensorboard"]),
        # DeePMD validates often, on a few batches.
        "validation": {"every_steps": every_steps, "max_samples": validation_frames},
        "checkpoint": {
            "every_steps": training.take("save_freq", 1000),
            "keep": training.take("max_ckpt_keep", 5),
        },
    }
