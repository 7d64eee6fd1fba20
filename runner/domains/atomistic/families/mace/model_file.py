"""Converts the module in one of MACE's own model files into options and weights."""

from typing import Any

import torch

from runner.base.errors import import_extra
from runner.contracts import InputError
from runner.domains.atomistic.config.models import parse_section
from runner.domains.atomistic.families.mace.model import (
    CLASS_OPTIONS,
    IRREPS_OPTIONS,
    PLAIN_OPTIONS,
    build_mace,
    import_mace,
    node_energies,
)
from runner.domains.atomistic.families.mace.options import MaceOptions
from runner.domains.atomistic.graph import Graph, Tensors
from runner.domains.precision import default_dtype

TOLERANCE = 1e-9
"""The largest difference in eV between an atom's energy in the file's model and in the rebuilt one.

It is also the relative tolerance. Both models run in float64, whatever the file's precision.
"""


def convert_module(module: Any) -> tuple[MaceOptions, Tensors]:
    """Returns the options of an unpickled MACE model, and the float64 state dict for `build_mace` of them.

    Files of earlier releases of MACE lack some of today's constant buffers, and have others. Those
    differences are ignored, and the rebuilt model must instead give the file's energies.
    """
    options = _options_of(module)
    with default_dtype(torch.float64):
        rebuilt, saved = build_mace(options), module.double().state_dict()
        for name, tensor in rebuilt.state_dict().items():
            if name in saved and saved[name].numel() in (1, tensor.numel()):
                tensor.copy_(saved[name].flatten().expand(tensor.numel()).view_as(tensor))
        _refuse_other_energies(module, rebuilt, options)
    return options, rebuilt.state_dict()


def _options_of(module: Any) -> MaceOptions:
    """Translates the arguments that MACE extracts from a model. Refuses the kinds that are not supported."""
    if (kind := type(module).__name__) != "ScaleShiftMACE":
        raise InputError(f"init_from holds a {kind}. Of MACE's models, only ScaleShiftMACE is supported.")
    modules = import_mace()
    try:
        config = import_extra("mace.tools.scripts_utils", "mace").extract_config_mace_model(module)
    except AttributeError as error:  # It fails on any radial basis but Bessel's.
        raise InputError(
            f"init_from: mace-torch cannot extract this model's options ({error}). Save its state_dict(), "
            "and give its options under `model`."
        ) from error
    if config["embedding_specs"]:
        inputs = ", ".join(config["embedding_specs"])
        raise InputError(f"init_from holds a MACE with the inputs {inputs}, which model=mace does not take.")
    if getattr(config["cueq_config"], "enabled", False):
        raise InputError(
            "init_from holds a MACE in cuEquivariance's form. Convert it with mace_cueq_to_e3nn."
        )
    symbols = import_extra("ase.data", "mace").chemical_symbols
    elements = [symbols[number] for number in config["atomic_numbers"].tolist()]
    gates = {function: name for name, function in modules.gate_dict.items() if function}
    options = {key: config[key] for key in PLAIN_OPTIONS}
    options |= {key: str(config[key]) for key in IRREPS_OPTIONS if config[key]}
    options |= {key: config[argument].__name__ for key, (argument, _) in CLASS_OPTIONS.items()}
    options |= {
        "type_map": elements,
        "elements": elements,
        "rcut": round(config["r_max"], 6),
        "num_polynomial_cutoff": round(config["num_polynomial_cutoff"]),
        "avg_num_neighbors": float(config["avg_num_neighbors"]),
        "gate": gates.get(config["gate"]),
    }
    return parse_section(MaceOptions, options, "model")


@torch.no_grad()
def _refuse_other_energies(module: Any, rebuilt: Any, options: MaceOptions) -> None:
    """Compares each head of the two models on a cluster whose distances run from 0.7 Å to the cut-off."""
    steps = torch.arange(12.0)
    # The atoms lie on a widening spiral.
    positions = torch.stack([steps.cos(), steps.sin(), 0.2 * steps], 1) * (0.6 + 0.15 * steps[:, None])
    distances = torch.cdist(positions, positions).fill_diagonal_(torch.inf)
    centre, neighbour = (distances < options.rcut).nonzero().T
    types = torch.linspace(0, len(module.atomic_numbers) - 1, len(steps)).round().long()
    graph = Graph(types, torch.zeros_like(types), centre, neighbour, positions[neighbour] - positions[centre])
    for head in range(len(options.heads or ())):
        theirs, ours = (
            node_energies(each.eval(), module.atomic_numbers[types], graph, head)
            for each in (module, rebuilt)
        )
        # Beside the E0s, a relative tolerance would hide any difference.
        e0s = rebuilt.atomic_energies_fn.atomic_energies[head, types]
        if not torch.allclose(ours - e0s, theirs - e0s, rtol=TOLERANCE, atol=TOLERANCE):
            raise InputError(
                "init_from holds a MACE that its options do not describe: rebuilt from them, it gives atomic "
                f"energies that differ by {(ours - theirs).abs().max():.2g} eV. If it was trained with "
                "cuequivariance, install that package. Otherwise run it as a custom potential."
            )
