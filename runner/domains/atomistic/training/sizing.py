"""Fills in the options that the data decides for any family, and refuses those that do not fit the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.base.errors import suggest
from runner.contracts import Arrays, InputError, OptionError, Statistic, Statistics
from runner.domains.atomistic.config.models import FittingOptions, HeadType, ModelOptions, revise_section
from runner.domains.atomistic.data import WEIGHTS, Field, FrameSet, FrameSource, Sample
from runner.domains.atomistic.data.extxyz import ONLY_IN_XYZ
from runner.domains.atomistic.graph import GraphRules
from runner.domains.atomistic.model import output_fields
from runner.domains.atomistic.training.losses.terms import Loss

NOT_PROPERTIES = {
    "coord",
    "box",
    "real_atom_types",
    "numb_copy",
    "fparam",
    "aparam",
    "spin",
    "charge_spin",
    "energy",
    "force",
    "virial",
    "hessian",
    "force_mag",
    "drdq",
    "config_type",
    *(field.name for field in WEIGHTS),
}
"""The arrays that are never taken for the label of a property head."""
ARRAY_NAMES = {
    *NOT_PROPERTIES,
    *ONLY_IN_XYZ,
    "dipole",
    "polarizability",
    "dos",
    "atom_dipole",
    "atom_polarizability",
    "atom_dos",
    "atom_ener",
    "atom_pref",
    "atom_ener_coeff",
    "atom_weight",
}


class DataContents:
    """Tells what some sources' files hold, as far as that is known without a pass over them."""

    def __init__(self, sources: Sequence[FrameSource]) -> None:
        self.sources = sources
        self.sets = [frames for source in sources for frames in source.sets]
        self.array_names = sorted({name for frames in self.sets for name in frames.first_with})

    def width(self, name: str, per_atom: bool = False) -> int:
        """Returns an array's numbers per frame or atom, in the first frame that has it, or 0 if none has."""
        for frames in self.sets:
            if name in frames.first_with:
                stored = frames.load(frames.first_with[name], [name])
                rows = len(stored.types) if per_atom else 1
                return max(np.size(stored.arrays[name]) // rows, 1)
        return 0

    def stored_names(self, fields: Sequence[Field]) -> list[str]:
        """Returns the names under which the files hold these arrays."""
        names = [field.name for field in fields]
        return sorted({s for frames in self.sets for s, name in frames.stored_names.items() if name in names})

    def missing(self, wanted: str, subject: str = "the training data") -> str:
        """Returns a message that says what the files lack, and what they have."""
        return (
            f"{self.sets[0].path}: {subject} has no {wanted}. It has {', '.join(self.array_names)}. If one "
            "of these is meant, name it in data.stored_as."
        )


def complete_head(options: ModelOptions, loss: Loss, contents: DataContents, statistics: Statistics) -> Any:
    """Returns the options with the head, its sizes and the magnetic types filled in."""
    options = revise_section(options, "fitting", **_head_sizes(options.fitting, loss, contents))
    if loss.needs_spin and options.spin.use_spin is None:
        use_spin = _magnetic_types(GraphRules(options), contents, statistics)
        options = revise_section(options, "spin", use_spin=use_spin)
    if options.preset_out_bias and options.fitting.type in ("dipole", "denoise"):
        raise OptionError(
            "model.preset_out_bias",
            options.preset_out_bias,
            "a head that predicts a vector has no output bias. Remove this key.",
        )
    return options


def _head_sizes(fitting: FittingOptions, loss: Loss, contents: DataContents) -> dict[str, Any]:
    """Returns the head's type, and those of its sizes that the config leaves to the data."""
    head = fitting.type or _head_for(loss, contents)
    if head not in loss.heads:
        problem = f"{type(loss).__name__} trains the head {' or '.join(loss.heads)}. Change this or the loss."
        raise OptionError("model.fitting.type", head, problem)
    sizes: dict[str, Any] = {
        "numb_fparam": len(fitting.default_fparam or ()) or contents.width("fparam"),
        "numb_aparam": contents.width("aparam", per_atom=True),
    }
    if head == "dos" and fitting.numb_dos is None:
        sizes["numb_dos"] = contents.width("dos") or contents.width("atom_dos", per_atom=True)
        if not sizes["numb_dos"]:
            raise InputError(contents.missing("'dos' or 'atom_dos'"))
    if head == "property":
        name = sizes["property_name"] = fitting.property_name or _only_property(contents)
        sizes["task_dim"] = contents.width(name)
        if not sizes["task_dim"]:
            raise InputError(contents.missing(f"'{name}' (model.fitting.property_name)"))
    return {key: size for key, size in sizes.items() if getattr(fitting, key) is None} | {"type": head}


def _head_for(loss: Loss, contents: DataContents) -> HeadType:
    """Returns the loss's only head, or else the one for which the data has labels."""
    if len(loss.heads) == 1:
        return loss.heads[0]
    labelled = [
        head
        for head in loss.heads
        if any(field.name in contents.array_names for field in output_fields(FittingOptions(type=head)))
    ]
    if not labelled:
        raise InputError(contents.missing(f"labels for a {' or '.join(loss.heads)} head"))
    if len(labelled) > 1:
        raise OptionError("model.fitting.type", None, f"the data has labels for {labelled}. Choose one.")
    return labelled[0]


def _only_property(contents: DataContents) -> str:
    """Returns the name of the only array that can be a property's label."""
    names = [n for n in contents.array_names if n not in NOT_PROPERTIES and not n.startswith("atom_")]
    if len(names) != 1:
        problem = f"give the name of the label to train on. The data has {', '.join(contents.array_names)}."
        raise OptionError("model.fitting.property_name", None, problem)
    return names[0]


def _magnetic_types(rules: GraphRules, contents: DataContents, statistics: Statistics) -> list[bool]:
    """Returns, for each type, whether any of its atoms has a spin in the training data."""
    reader = rules.reader([Field("spin", True, 3, required=True)])

    def measure(samples: list[Sample]) -> Arrays:
        types = [frame.types[frame.arrays["spin"].any(1)] for frame in map(reader.read, samples)]
        return {"atoms": np.bincount(np.concatenate(types), minlength=len(rules.type_map))}

    settings = {"type_map": rules.type_map}
    requests = [
        Statistic(name="magnetic_atoms", source=source, settings=settings, measure=measure, merge=np.add)
        for source in contents.sources
    ]
    return (np.sum([found["atoms"] for found in statistics(requests)], axis=0) > 0).tolist()


def check_array_names(sets: Sequence[FrameSet], property_name: str | None) -> None:
    """Refuses keys of `data.stored_as` that nothing reads. A property may have any name."""
    known = ARRAY_NAMES | ({property_name, f"atom_{property_name}"} if property_name else set())
    for frames in sets:
        for name, stored in frames.stored_as.items():
            if name not in known:
                problem = f"no array of that name is read. {suggest(name, sorted(known))}"
                raise OptionError(f"data.stored_as.{name}", stored, problem)


def check_type_names(sets: Sequence[FrameSet], type_map: Sequence[str], was_given: bool) -> None:
    """Refuses a name outside the type map, even if no atom uses it, and numbers that would be a guess."""
    has_names = any(frames.names is not None for frames in sets) or not all(map(str.isdigit, type_map))
    for frames in sets:
        if frames.names is None and has_names and not was_given:
            raise InputError(
                f"{frames.locate('type')}: has no type_map.raw, but other systems name their types. "
                "Add one, or say what the numbers mean with model.type_map."
            )
        for name in frames.names or ():
            if name not in type_map:
                raise InputError(
                    f"{frames.locate('type_map')}, all frames: the type '{name}' is not in "
                    f"model.type_map={list(type_map)}. Add it there."
                )
