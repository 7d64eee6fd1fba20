"""The model and the loss of a DeePMD input, each as the name of a config group and its options."""

from typing import Any

from torch import Tensor

from runner.config.options import Options
from runner.config.recipes import built_in_targets
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.config.losses import (
    DosLossOptions,
    EnerLossOptions,
    EnerSpinLossOptions,
    PropertyLossOptions,
    TensorLossOptions,
)
from runner.domains.atomistic.config.models import parse_section
from runner.domains.atomistic.model.family import ImportedModel, family_named_by

LOSSES: dict[str, type[Options]] = {
    "ener": EnerLossOptions,
    "ener_spin": EnerSpinLossOptions,
    "tensor": TensorLossOptions,
    "dos": DosLossOptions,
    "property": PropertyLossOptions,
}


def convert_model(model: Section, tensors: dict[str, Tensor] | None = None) -> ImportedModel:
    """Hands the section `model`, and a checkpoint's tensors if any, to the family that has its descriptor."""
    readers: dict[str, Any] = {}
    for target, declared in built_in_targets():
        if family := family_named_by(declared):
            readers |= dict.fromkeys(family.deepmd_types, (family, target))
    model.choose("type", "standard", {"standard": None})
    # A copy of the section, since choosing takes the option out, and the family reads it again.
    descriptor = Section(model.values.get("descriptor", {}), model.key("descriptor"))
    family, target = descriptor.choose("type", "missing", readers)
    return family.from_deepmd(target, model, tensors)


def convert_loss(loss: Section) -> tuple[str, dict[str, Any]]:
    group = loss.choose("type", "ener", {name: name for name in LOSSES})
    options = loss.take_all(LOSSES[group].declared())
    if group == "property":
        loss.note("type", "the loss is a mean over the batch's frames, not a sum.")
        if options.get("loss_func") == "rmse":
            options["loss_func"] = "mse"
            loss.note(
                "loss_func", "rmse depends on how a batch is cut, so mse stands in; its minimum is the same."
            )
    values = parse_section(LOSSES[group], options, "loss").as_dict()
    for term in (key.removeprefix("start_pref_") for key in values if key.startswith("start_pref_")):
        if term != "h" and bool(values[f"start_pref_{term}"]) != bool(values[f"limit_pref_{term}"]):
            loss.note(f"start_pref_{term}", "DeePMD drops a term if one prefactor is 0. Here both must be.")
    loss.close()
    return group, options
