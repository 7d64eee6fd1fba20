"""Builds DeePMD-kit's own DPA-4 model from our options."""

import multiprocessing
from types import ModuleType
from typing import Any

import torch

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.atomistic.config.models import revise
from runner.domains.atomistic.families.dpa4.options import SET_ELSEWHERE, Dpa4Options

SECTIONS = ("descriptor", "fitting_net")


def _import(module: str) -> ModuleType:
    """Imports a module of DeePMD-kit, and restores the way to start processes, which that changes."""
    method = multiprocessing.get_start_method(allow_none=True)
    try:
        return import_extra(f"deepmd.{module}", "dpa4")
    except InputError:
        raise
    except Exception as error:  # Its wheel is tied to one torch, and the e3nn of the mace extra is too old.
        raise InputError(
            f"DeePMD-kit cannot be imported ({type(error).__name__}). Install it in an environment "
            "without the mace extra, and for your torch: pip install --no-binary deepmd-kit '.[dpa4]'"
        ) from error
    finally:
        multiprocessing.set_start_method(method, force=True)


def _section(options: Dpa4Options, **of_both: Any) -> dict[str, Any]:
    """Returns the section `model` of a DeePMD-kit input, checked and with all defaults."""
    section: dict[str, Any] = {
        "type": "dpa4",
        "type_map": options.type_map,
        "descriptor": options.descriptor | of_both | {"rcut": options.rcut, "use_amp": False},
        "fitting_net": options.fitting_net | of_both,
        "pair_exclude_types": options.descriptor.get("exclude_types", []),
    }
    if radii := options.short_range.bridging:
        section |= {"bridging_method": "zbl", "bridging_r_inner": radii[0], "bridging_r_outer": radii[1]}
    schema = _import("utils.argcheck").model_args()
    try:
        section = schema.normalize_value(section, trim_pattern="_*")
        schema.check_value(section, strict=True)
    except import_extra("dargs.dargs", "dpa4").ArgumentError as error:
        raise InputError(f"model: DeePMD-kit refuses these options: {error}") from None
    return section


def completed(options: Dpa4Options) -> Any:
    """Returns the options with DeePMD-kit's defaults written out, so that a saved model keeps them."""
    section = _section(options)
    parts: dict[str, Any] = {
        name: {key: value for key, value in section[name].items() if key not in SET_ELSEWHERE}
        for name in SECTIONS
    }
    latest = _import("pt.model.descriptor.sezm").DescrptSeZM.LATEST_VERSION
    if (options.version or latest) > latest:
        raise InputError(f"model.version={options.version} needs a newer DeePMD-kit. This one has {latest}.")
    return revise(options, version=options.version or latest, **parts)


def build_network(options: Dpa4Options, dtype: torch.dtype) -> Any:
    """Returns DeePMD-kit's model on the CPU. Its weights are drawn from torch's global generator."""
    section = _section(options, precision=str(dtype).removeprefix("torch."))
    try:
        network = _import("pt.model.model").get_model(section).cpu()
    except ValueError as error:
        raise InputError(f"model: DeePMD-kit refuses these options: {error}") from None
    if options.version:
        # DeePMD-kit sets this attribute in `load_state_dict`, but weights are loaded here by copying.
        network.atomic_model.descriptor.version = options.version
        network.atomic_model.descriptor.version_tensor.fill_(options.version)
    if section["fitting_net"]["dim_case_embd"]:
        network.set_case_embd(options.case_index)
    return network
