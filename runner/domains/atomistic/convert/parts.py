"""Converts parts of a DeePMD input: a model, a loss, and what several tasks share."""

from typing import Any

from runner.config.options import Options
from runner.config.recipes import built_in_targets
from runner.contracts import InputError, Recipe
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.config.losses import (
    DosLossOptions,
    EnerLossOptions,
    EnerSpinLossOptions,
    PropertyLossOptions,
    TensorLossOptions,
)
from runner.domains.atomistic.config.models import parse_section
from runner.domains.atomistic.graph import Tensors
from runner.domains.atomistic.model import family_named_by
from runner.domains.atomistic.model.family import ImportedModel

LOSSES: dict[str, type[Options]] = {
    "ener": EnerLossOptions,
    "ener_spin": EnerSpinLossOptions,
    "tensor": TensorLossOptions,
    "dos": DosLossOptions,
    "property": PropertyLossOptions,
}

SHARED_PATHS = {
    ("descriptor", "0"): ["descriptor"],
    ("descriptor", "1"): ["descriptor.type_embedding"],
    ("fitting_net", "0"): ["fitting.nets", "fitting.inputs"],
}
"""The modules that tasks share, for each of DeePMD-kit's parts and levels of sharing."""
PRECISIONS = ("fp64", "fp32", "fp16", "bf16")


def convert_model(model: Section, tensors: Tensors | None = None) -> ImportedModel:
    """Hands the section `model`, and a checkpoint's tensors if any, to the family that has its descriptor."""
    readers: dict[str, Any] = {}
    for target, declared in built_in_targets():
        if family := family_named_by(declared):
            readers |= dict.fromkeys(family.deepmd_types, (family, target))
    # The type of a model is "standard", or else that of its descriptor, which then need not repeat it.
    named = model.choose("type", "standard", {"standard": None} | {name: name for name in readers})
    # A copy of the section, since choosing takes the option out, and the family reads it again.
    descriptor = Section(model.values.get("descriptor", {}), model.key("descriptor"))
    if not (named or "type" in descriptor.values):
        problem = f"{descriptor.key('type') if descriptor.values else descriptor.name} is missing"
        raise InputError(f"{problem}. A model needs a descriptor of one of the types {', '.join(readers)}.")
    family, target = descriptor.choose("type", named, readers)
    return family.from_deepmd(target, model, tensors)


def convert_loss(loss: Section) -> tuple[str, Recipe]:
    """Returns the choice of the config group `loss`, and its options."""
    group = loss.choose("type", "ener", {name: name for name in LOSSES})
    options = loss.take_all(LOSSES[group].declared())
    if group == "property":
        loss.note("type", "the loss is a mean over the batch's frames, not a sum.")
        if options.get("loss_func") == "rmse":
            options["loss_func"] = "mse"
            loss.note(
                "loss_func",
                "mse is used in place of rmse, whose gradient would depend on the micro-batches. Both have "
                "the same minimum.",
            )
    values = parse_section(LOSSES[group], options, "loss").as_dict()
    for term in (key.removeprefix("start_pref_") for key in values if key.startswith("start_pref_")):
        if term != "h" and bool(values[f"start_pref_{term}"]) != bool(values[f"limit_pref_{term}"]):
            loss.note(
                f"start_pref_{term}",
                "DeePMD-kit drops a term if either of its prefactors is 0. Here the term is kept unless "
                "both are 0.",
            )
    loss.close()
    return group, options


def split_models(model: Section) -> tuple[dict[str, ImportedModel], list[str]]:
    """Returns each task's converted model, and the paths of the shared modules."""
    parts, listed = model.section("shared_dict").values, model.section("model_dict")
    models: dict[str, Section] = {}
    links: dict[str, dict[str, list[str]]] = {"descriptor": {}, "fitting_net": {}}
    names = list(listed.values)
    for name in names:
        models[name] = task = listed.section(name)
        task.task_index = sorted(names).index(name)
        task.values = model.values | task.values
        for key in ("type_map", *links):
            if isinstance(link := task.values.get(key), str):
                part, _, level = link.partition(":")
                if part not in parts:
                    raise InputError(f"{task.key(key)}={link} is not in model.shared_dict.")
                task.values[key] = parts[part]
                if key in links:
                    links[key].setdefault(part, []).append(level or "0")
    if not models:
        raise InputError("model.model_dict holds no task.")
    imported = {name: convert_model(section) for name, section in models.items()}
    paths, shared = imported[names[0]].shared_paths or SHARED_PATHS, []
    for key, users in links.items():
        # The first user of a part is its owner, whose level says nothing.
        for part, (_, *levels) in users.items():
            if not levels:
                continue
            if len(levels) + 1 < len(models) or len(set(levels)) > 1 or (key, levels[0]) not in paths:
                raise InputError(f"model.shared_dict.{part} must be shared by all tasks, and at one level.")
            shared += paths[key, levels[0]]
    return imported, shared


def convert_chances(training: Section, tasks: dict[str, Recipe]) -> None:
    """Gives each task its probability or its epochs."""
    for theirs, ours in (("num_epoch_dict", "epochs"), ("model_prob", "probability")):
        if values := training.section(theirs).values:
            if values.keys() != tasks.keys():
                raise InputError(f"{training.key(theirs)} needs one value for each of {', '.join(tasks)}.")
            for name, value in values.items():
                tasks[name][ours] = value
            return
    training.note(
        "model_prob",
        "it is not given, so each task is drawn by its number of batches, and not by its number of systems "
        "as in DeePMD-kit.",
    )


def merge_training(settings: dict[str, Recipe], tasks: dict[str, Recipe], training: Section) -> Recipe:
    """Returns one `training` section, given each task's `settings`. Batch sizes are written into `tasks`."""
    precisions = {task["precision"] for task in settings.values()}
    merged: Recipe = {"precision": min(precisions, key=PRECISIONS.index)}
    if len(precisions) > 1:
        training.note("precision", f"all tasks have one precision, here {merged['precision']}.")
    if frozen := [f"tasks.{name}.{p}" for name, task in settings.items() for p in task.get("freeze", ())]:
        merged["freeze"] = frozen
    tokens = {task.get("batch_tokens") for task in settings.values()}
    if len(tokens) == 1 and None not in tokens:
        return merged | {"batch_tokens": tokens.pop()}
    for name, task in settings.items():
        tasks[name]["batch_size"] = task.get("batch_size", 1)
        if "batch_tokens" in task:
            reason = (
                "a batch size in atoms must be the same for all tasks, so this task takes 1 frame in each "
                "batch."
            )
            training.note(f"data_dict.{name}.training_data.batch_size", reason)
    return merged
