"""Reads DPA-4 from DeePMD-kit's inputs and checkpoints."""

import torch

from runner.contracts import InputError, Recipe
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.config.models import parse_section
from runner.domains.atomistic.families.deepmd.reader import (
    ONLY_FOR_TRAINING,
    per_type_options,
    precision_and_freezing,
)
from runner.domains.atomistic.families.dpa4.options import (
    DESCRIPTOR,
    FITTING_NET,
    SET_ELSEWHERE,
    Dpa4Options,
)
from runner.domains.atomistic.families.dpa4.package import build_network
from runner.domains.atomistic.graph import Tensors
from runner.domains.atomistic.model.family import ImportedModel

TYPES = ("dpa4", "DPA4", "sezm", "SeZM")
HEADS = dict.fromkeys(("dpa4_ener", "sezm_ener"))
BRIDGING = {"bridging_r_inner": 0.5, "bridging_r_outer": 0.8}
"""The radii of the bridging, with DeePMD-kit's defaults."""
SHARED_PATHS = {("descriptor", "0"): [DESCRIPTOR], ("fitting_net", "0"): [f"{FITTING_NET}.filter_layers"]}
HARMLESS = {*ONLY_FOR_TRAINING, "use_compile", "enable_tf32", "use_amp", "data_stat_protect"}


def read_model(target: str, model: Section, tensors: Tensors | None) -> ImportedModel:
    """Converts the section `model`, and a checkpoint's tensors if given. Only those need DeePMD-kit."""
    descriptor, fitting = model.section("descriptor"), model.section("fitting_net")
    descriptor.take_all(["type", "sel"])
    fitting.choose("type", "dpa4_ener", HEADS)
    for section in (descriptor, fitting):
        section.values.setdefault("precision", "float32")
    training = precision_and_freezing(descriptor, fitting, (DESCRIPTOR, FITTING_NET))
    options = model.take_all(["type_map"]) | descriptor.take_all(["rcut"])
    options |= per_type_options(model, fitting, options) | {"short_range": _short_range(model)}
    if excluded := model.take("pair_exclude_types"):
        descriptor.values["exclude_types"] = excluded
    for name, section in (("descriptor", descriptor), ("fitting_net", fitting)):
        options[name] = section.take_all([key for key in section.values if key not in SET_ELSEWHERE])
    if options["fitting_net"].get("dim_case_embd"):
        options["case_index"] = model.task_index
    for section in (descriptor, fitting, model):
        section.close(harmless=HARMLESS)
    parsed = parse_section(Dpa4Options, options, "model")
    weights: Tensors = {}
    if tensors is not None:
        weights, options["version"] = _weights(parsed, tensors)
    recipe = {"_target_": target} | options
    return ImportedModel("dpa4", options, recipe, "dpa4", training, weights, SHARED_PATHS)


def _short_range(model: Section) -> Recipe:
    """Returns the section `short_range`, which has DeePMD-kit's bridging or nothing."""
    radii = [model.take(key, default) for key, default in BRIDGING.items()]
    model.values["bridging_method"] = str(model.take("bridging_method")).lower()
    is_bridged = model.choose("bridging_method", "none", {"none": False, "zbl": True})
    return {"zbl": False} | ({"bridging": radii} if is_bridged else {})


def _weights(options: Dpa4Options, tensors: Tensors) -> tuple[Tensors, float]:
    """Returns the weights under our names, and their version. DeePMD-kit loads them, to upgrade old ones."""
    with torch.random.fork_rng(devices=[]):
        network = build_network(options, torch.float64)
    parts = network.atomic_model
    try:
        parts.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"its weights do not fit the installed DeePMD-kit: {error}") from None
    bias = parts.out_bias[0] + parts.fitting_net.bias_atom_e
    parts.out_bias.zero_()
    parts.fitting_net.bias_atom_e.zero_()
    weights = {f"network.{name}": tensor for name, tensor in network.state_dict().items()}
    weights |= {"fitting.bias": bias, "fitting.spread": parts.out_std[0].clone()}
    return weights, parts.descriptor.version
