"""Reads what DeePMD-kit's models have in common from its input files and checkpoints."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from runner.contracts import InputError, Recipe
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.config.models import OPTIONS_OF_HEAD, FittingOptions, parse_section
from runner.domains.atomistic.graph import Tensors

OF_MODEL = ("type_map", "atom_exclude_types", "pair_exclude_types", "data_stat_protect")
ONLY_FOR_TRAINING = {
    "seed",
    "precision",
    "trainable",
    "trainable_ln",
    "rcond",
    "info",
    "model_branch_alias",
    "data_stat_nbatch",
    "data_bias_nsample",
    "srtab_add_bias",
    "finetune_head",
    "use_tebd_bias",
    "compress",
    "sw_rmin",
    "sw_rmax",
    "smin_alpha",
}
"""The options that may be dropped. Any other without a counterpart would change the model."""
NOT_OF_DESCRIPTOR = {
    *OF_MODEL,
    "preset_out_bias",
    "vacuum_energies",
    "keep_all_neighbours",
    "tabulate",
    "tabulate_from",
    "fitting",
    "spin",
    "short_range",
    "training_range",
}
"""Our options that are not looked for in DeePMD-kit's section `descriptor`."""
REDUNDANT = re.compile(r"\._networks\.|\.compress_(info|data)\.|type_embd_data|default_(fparam|chg_spin)")
"""Matches the tensors of a checkpoint that only repeat others, or an option."""
TABLE = ".embedding.embedding_net.layers.0"


RENAMES = [
    (r"^fitting_net\.(.param)_avg", r"fitting.inputs.\1.mean"),
    (r"^fitting_net\.case_embd", "fitting.case_code"),
    (r"\.matrix$", ".weight"),
    (r"\.idt$", ".dt"),
]


class DeepmdReader:
    """Converts a model's options and tensors. A subclass adds what is special to its descriptor."""

    block: str
    """The name of the module, within DeePMD-kit's descriptor, that holds the environment statistics."""
    renames: Sequence[tuple[str, str]] = ()
    """Regular expressions and their replacements, which turn its names of tensors into ours."""
    presets: ClassVar[dict[str, Recipe]] = {}
    """For each choice of `model` in `conf/` that differs from the defaults, the options that it sets."""

    def options(self, declared: Any, model: Section, descriptor: Section) -> tuple[Recipe, Recipe]:
        """Returns the model's options, checked against `declared`, and those that belong to `training`."""
        fitting, spin = model.section("fitting_net"), model.section("spin")
        options = model.take_all(OF_MODEL) | self.descriptor_options(declared, descriptor)
        options["fitting"] = _convert_head(fitting)
        if spin.values:
            options["spin"] = spin.take_all(["use_spin", "virtual_scale"])
        options["short_range"] = {"zbl": False}
        if table := model.take("use_srtab"):
            options["short_range"] |= {"table": table} | model.take_all(["sw_rmin", "sw_rmax", "smin_alpha"])
        parse_section(declared, options, "model")
        options |= per_type_options(model, fitting, options)
        training = precision_and_freezing(descriptor, fitting, ("descriptor", "fitting"))
        for section in (descriptor, fitting, spin, model):
            section.close(harmless=ONLY_FOR_TRAINING)
        parse_section(declared, options, "model")
        return options, training

    def descriptor_options(self, declared: Any, descriptor: Section) -> Recipe:
        """Takes the options out of the section `descriptor`."""
        return descriptor.take_all(key for key in declared.declared() if key not in NOT_OF_DESCRIPTOR)

    def weights(self, tensors: Tensors, rules: Any) -> Tensors:
        """Returns a checkpoint's tensors under our names. Unknown ones are kept, to be reported as unused."""
        weights = {
            # DeePMD-kit repeats these for every slot, and the last for three columns.
            "descriptor.environment.mean": tensors.pop(f"descriptor.{self.block}.mean")[:, 0, 0],
            "descriptor.environment.std": tensors.pop(f"descriptor.{self.block}.stddev")[:, 0, :2],
            "fitting.bias": tensors.pop("out_bias")[0] + tensors.pop("fitting_net.bias_atom_e"),
            "fitting.spread": tensors.pop("out_std")[0],
        }
        for name in [name for name in tensors if name.endswith(f"{TABLE}.matrix")]:
            table, bias = tensors.pop(name), tensors.pop(name.replace(".matrix", ".bias"), 0)
            weights[name.replace(f"{TABLE}.matrix", ".weight")] = table + bias + one_hot_skip(table)
        for name, tensor in tensors.items():
            if match := re.fullmatch(r"fitting_net\.(.param)_inv_std", name):
                weights[f"fitting.inputs.{match[1]}.std"] = 1 / tensor
            elif not REDUNDANT.search(name) and (ours := self.our_name(name, rules)):
                weights[ours] = tensor.T if name.endswith(".matrix") and tensor.ndim == 2 else tensor
        return weights

    def our_name(self, name: str, rules: Any) -> str | None:
        """Returns our name of a tensor, or None for the fitting net of a type without an output."""
        if match := re.fullmatch(r"fitting_net\.filter_layers\.networks\.(\d+)\.layers(.*)", name):
            if rules.blocks_by_type and not rules.has_output[int(match[1])]:
                return None
            name = f"fitting.nets.{match[1] if rules.blocks_by_type else 'all'}{match[2]}"
        for pattern, replacement in (*self.renames, *RENAMES):
            name = re.sub(pattern, replacement, name)
        return name


def one_hot_skip(table: Tensor) -> Tensor | int:
    """Returns what DeePMD-kit adds to a type embedding: it is a layer on one-hot rows, with a skip."""
    rows, width = table.shape
    return torch.eye(rows).repeat(1, width // rows) if width in (rows, 2 * rows) else 0


def _convert_head(fitting: Section) -> Recipe:
    """Returns the section `model.fitting`."""
    head = fitting.choose(
        "type", "ener", {each: each for each in ("ener", "dipole", "polar", "dos", "property")}
    )
    foreign = {name for other, names in OPTIONS_OF_HEAD.items() if other != head for name in names}
    # DeePMD reads fparam and aparam only if asked to, where the default here follows the data.
    defaults = {"type": head, "numb_fparam": 0, "numb_aparam": 0}
    return defaults | fitting.take_all(name for name in FittingOptions.declared() if name not in foreign)


def per_type_options(model: Section, fitting: Section, options: Recipe) -> Recipe:
    """Converts the options that DeePMD-kit gives as lists along the type map."""
    selected = fitting.take("sel_type")
    in_vacuum = fitting.take("atom_ener")
    preset = next(filter(None, [*model.section("preset_out_bias").values.values(), in_vacuum]), None)
    if isinstance(in_vacuum, list) and any(value is not None for value in in_vacuum):
        difference = (
            "it becomes model.preset_out_bias, which pins the bias as DeePMD's TensorFlow backend does. "
            "For an isolated atom to have exactly this energy, use model.vacuum_energies."
        )
        fitting.note("atom_ener", difference if preset is in_vacuum else "dropped for model.preset_out_bias.")
    if selected is None and preset is None:
        return {}
    type_map = options.get("type_map")
    found: Recipe = {}
    if type_map is None or not isinstance(selected or [], list) or not isinstance(preset or [], list):
        raise InputError("sel_type, atom_ener and preset_out_bias must be lists, and need model.type_map.")
    if selected is not None:
        excluded = options.get("atom_exclude_types", [])
        found["atom_exclude_types"] = [t for t in range(len(type_map)) if t not in selected or t in excluded]
    if preset is not None:
        if len(preset) > len(type_map):
            raise InputError(
                "atom_ener or preset_out_bias has more entries than model.type_map. Give one for each type."
            )
        found["preset_out_bias"] = {n: v for n, v in zip(type_map, preset, strict=False) if v is not None}
    return found


def precision_and_freezing(descriptor: Section, fitting: Section, paths: Sequence[str]) -> Recipe:
    """Returns `training.precision` and `training.freeze`, which DeePMD-kit sets for the two `paths`."""
    names = {"default": "fp64", "float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
    precisions = {section.choose("precision", "default", names) for section in (descriptor, fitting)}
    training: Recipe = {"precision": next(name for name in names.values() if name in precisions)}
    if len(precisions) > 1:
        fitting.note("precision", f"the whole model has one precision, here {training['precision']}.")
    for section, path in zip((descriptor, fitting), paths, strict=True):
        if section.values.get("trainable") is False:
            section.take("trainable")
            training.setdefault("freeze", []).append(f"{path}.*")
    return training
