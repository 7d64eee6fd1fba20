"""What an input with several tasks has besides their models, losses and data."""

from typing import Any

from runner.base.errors import InputError
from runner.domains.atomistic.config.deepmd_input import Section

SHARED_PATHS = {
    ("descriptor", "0"): ["descriptor"],
    ("descriptor", "1"): ["descriptor.type_embedding"],
    ("fitting_net", "0"): ["fitting.nets", "fitting.inputs"],
}
PRECISIONS = ("fp64", "fp32", "fp16", "bf16")


def split_models(model: Section) -> tuple[dict[str, Section], list[str]]:
    """Each task's model with the shared parts written out, and the paths of the modules they share."""
    parts, listed = model.section("shared_dict").values, model.section("model_dict")
    models: dict[str, Section] = {}
    links: dict[str, dict[str, list[str]]] = {"descriptor": {}, "fitting_net": {}}
    for name in list(listed.values):
        models[name] = own = listed.section(name)
        own.values = model.values | own.values
        for key in ("type_map", *links):
            if isinstance(link := own.values.get(key), str):
                part, _, level = link.partition(":")
                if part not in parts:
                    raise InputError(f"{own.key(key)}={link} is not in model.shared_dict.")
                own.values[key] = parts[part]
                if key in links:
                    links[key].setdefault(part, []).append(level or "0")
    if not models:
        raise InputError("model.model_dict holds no task.")
    shared = []
    for key, users in links.items():
        # The first user of a part is its owner, whose level says nothing.
        for part, (_, *levels) in users.items():
            if not levels:
                continue
            if len(levels) + 1 < len(models) or len(set(levels)) > 1 or (key, levels[0]) not in SHARED_PATHS:
                raise InputError(f"model.shared_dict.{part} must be shared by all tasks, and at one level.")
            shared += SHARED_PATHS[key, levels[0]]
    return models, shared


def convert_chances(training: Section, tasks: dict[str, dict[str, Any]]) -> None:
    """Gives each task its probability or its epochs."""
    for theirs, ours in (("num_epoch_dict", "epochs"), ("model_prob", "probability")):
        if values := training.section(theirs).values:
            if values.keys() != tasks.keys():
                raise InputError(f"{training.key(theirs)} needs one value for each of {', '.join(tasks)}.")
            for name, value in values.items():
                tasks[name][ours] = value
            return
    training.note("model_prob", "without it, tasks are drawn by their number of batches, not of systems.")


def merge_training(
    settings: dict[str, dict[str, Any]], tasks: dict[str, dict[str, Any]], training: Section
) -> dict[str, Any]:
    """One `training` from that of each task. Batch sizes go to `tasks`."""
    precisions = {own["precision"] for own in settings.values()}
    merged: dict[str, Any] = {"precision": min(precisions, key=PRECISIONS.index)}
    if len(precisions) > 1:
        training.note("precision", f"all tasks have one precision, here {merged['precision']}.")
    if frozen := [f"tasks.{name}.{p}" for name, own in settings.items() for p in own.get("freeze", ())]:
        merged["freeze"] = frozen
    tokens = {own.get("batch_tokens") for own in settings.values()}
    if len(tokens) == 1 and None not in tokens:
        return merged | {"batch_tokens": tokens.pop()}
    for name, own in settings.items():
        tasks[name]["batch_size"] = own.get("batch_size", 1)
        if "batch_tokens" in own:
            reason = "a size in atoms must be the same for all tasks, so this one takes 1 frame."
            training.note(f"data_dict.{name}.training_data.batch_size", reason)
    return merged
