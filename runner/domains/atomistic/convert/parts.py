"""The model and the loss of a DeePMD input, each as the name of a config group and its options."""

from typing import Any

from runner.base.errors import InputError
from runner.config.options import OptionError, Options
from runner.domains.atomistic import options as declared
from runner.domains.atomistic.convert.document import Section
from runner.domains.atomistic.options.models import OPTIONS_OF_HEAD, FittingOptions

DESCRIPTORS = {
    "se_e2_a": "se_a",
    "se_a": "se_a",
    "se_atten": "dpa1",
    "dpa1": "dpa1",
    "se_atten_v2": "dpa1_v2",
    "dpa3": "dpa3",
}
CLASSES = {"se_a": "SeA", "dpa1": "Dpa1", "dpa1_v2": "Dpa1", "dpa3": "Dpa3"}
DPA3_DEFAULTS = {
    **{"a_dim": 64, "a_compress_rate": 0, "a_compress_e_rate": 1, "activation_function": "silu"},
    **dict.fromkeys(
        ("a_compress_use_split", "smooth_edge_update", "edge_init_use_dist", "use_exp_switch"), False
    ),
    "keep_all_neighbours": False,
}
"""DeePMD's, where they are not those of its stock example."""
SE_ATTEN_V2 = {"tebd_input_mode": "strip", "smooth_type_embedding": True, "set_davg_zero": False}
HEADS = {head: head for head in ("ener", "dipole", "polar", "dos", "property")}
LOSSES: dict[str, type[Options]] = {
    "ener": declared.EnerLossOptions,
    "ener_spin": declared.EnerSpinLossOptions,
    "tensor": declared.TensorLossOptions,
    "dos": declared.DosLossOptions,
    "property": declared.PropertyLossOptions,
}
OF_MODEL = ("type_map", "atom_exclude_types", "pair_exclude_types", "data_stat_protect")
ONLY_FOR_TRAINING = {
    *("seed", "precision", "trainable", "trainable_ln", "rcond", "info", "model_branch_alias"),
    *("data_stat_nbatch", "data_bias_nsample", "srtab_add_bias", "finetune_head", "use_tebd_bias"),
    *("compress", "sw_rmin", "sw_rmax", "smin_alpha"),
}
"""Any other option of a model that has no counterpart would make it another model."""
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
}


def _checked(kind: type[Options], values: dict[str, Any], section: str) -> dict[str, Any]:
    try:
        kind.parse(values)
    except OptionError as error:
        raise error.within(section) from None
    return values


def convert_model(model: Section) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The group, the model's options, and those of `training` that DeePMD keeps with the model."""
    model.choose("type", "standard", {"standard": None})
    descriptor, fitting = model.section("descriptor"), model.section("fitting_net")
    group = descriptor.choose("type", "missing", DESCRIPTORS)
    kind = getattr(declared, f"{CLASSES[group]}Options")
    options = model.take_all(OF_MODEL) | (_convert_repflow(descriptor) if group == "dpa3" else {})
    options |= descriptor.take_all(key for key in kind.declared() if key not in NOT_OF_DESCRIPTOR)
    if descriptor.take("stripped_type_embedding"):
        options["tebd_input_mode"] = "strip"
    options["fitting"] = _convert_head(fitting)
    spin = model.section("spin")
    if spin.values:
        options["spin"] = spin.take_all(["use_spin", "virtual_scale"])
    if table := model.take("use_srtab"):
        options["short_range"] = {"table": table} | model.take_all(["sw_rmin", "sw_rmax", "smin_alpha"])
    _checked(kind, options, "model")
    options |= _per_type_options(model, fitting, options)
    training = _precision_and_freezing(descriptor, fitting)
    for section in (descriptor, fitting, spin, model):
        section.close(harmless=ONLY_FOR_TRAINING)
    return group, _checked(kind, options, "model"), training


def model_recipe(group: str, options: dict[str, Any]) -> dict[str, Any]:
    """The same model without its config group."""
    target = f"runner.domains.atomistic.{CLASSES[group]}"
    return {"_target_": target} | (SE_ATTEN_V2 if group == "dpa1_v2" else {}) | options


def _convert_repflow(descriptor: Section) -> dict[str, Any]:
    repflow = descriptor.section("repflow")
    for key in ("e_rcut", "e_rcut_smth", "e_sel", "a_rcut", "a_rcut_smth", "a_sel"):
        if key not in repflow.values:
            raise InputError(f"{repflow.key(key)} is missing.")
    factor = repflow.take("sel_reduce_factor", 10)
    options = DPA3_DEFAULTS | {key: repflow.take(f"e_{key}") for key in ("rcut", "rcut_smth", "sel")}
    options |= repflow.take_all(declared.Dpa3Options.declared())
    options |= {"sel_reduce_factor": factor} if repflow.take("use_dynamic_sel") else {}
    options |= {"fix_stat_std": 0.3} if repflow.take("skip_stat") else {}
    # These choose between ways to compute the same.
    repflow.take("optim_update")
    descriptor.take("use_loc_mapping")
    repflow.close(harmless=ONLY_FOR_TRAINING)
    return options


def _convert_head(fitting: Section) -> dict[str, Any]:
    head = fitting.choose("type", "ener", HEADS)
    foreign = {name for other, names in OPTIONS_OF_HEAD.items() if other != head for name in names}
    # DeePMD reads fparam and aparam only if asked to, where the default here follows the data.
    defaults = {"type": head, "numb_fparam": 0, "numb_aparam": 0}
    return defaults | fitting.take_all(name for name in FittingOptions.declared() if name not in foreign)


def _per_type_options(model: Section, fitting: Section, options: dict[str, Any]) -> dict[str, Any]:
    """Those that DeePMD gives as lists along the type map."""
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
    type_map, found = options.get("type_map"), dict[str, Any]()
    if type_map is None or not isinstance(selected or [], list) or not isinstance(preset or [], list):
        raise InputError("sel_type, atom_ener and preset_out_bias must be lists, and need model.type_map.")
    if selected is not None:
        excluded = options.get("atom_exclude_types", [])
        found["atom_exclude_types"] = [t for t in range(len(type_map)) if t not in selected or t in excluded]
    if preset is not None:
        if len(preset) > len(type_map):
            raise InputError("atom_ener or preset_out_bias has more entries than model.type_map.")
        found["preset_out_bias"] = {n: v for n, v in zip(type_map, preset, strict=False) if v is not None}
    return found


def _precision_and_freezing(descriptor: Section, fitting: Section) -> dict[str, Any]:
    names = {"default": "fp64", "float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
    precisions = {section.choose("precision", "default", names) for section in (descriptor, fitting)}
    training: dict[str, Any] = {"precision": next(name for name in names.values() if name in precisions)}
    if len(precisions) > 1:
        fitting.note("precision", f"the whole model has one precision, here {training['precision']}.")
    for section, pattern in ((descriptor, "descriptor.*"), (fitting, "fitting.*")):
        if section.values.get("trainable") is False:
            section.take("trainable")
            training.setdefault("freeze", []).append(pattern)
    return training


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
    values = LOSSES[group].defaults() | _checked(LOSSES[group], options, "loss")
    for term in (key.removeprefix("start_pref_") for key in values if key.startswith("start_pref_")):
        if term != "h" and bool(values[f"start_pref_{term}"]) != bool(values[f"limit_pref_{term}"]):
            loss.note(f"start_pref_{term}", "DeePMD drops a term if one prefactor is 0. Here both must be.")
    loss.close()
    return group, options
