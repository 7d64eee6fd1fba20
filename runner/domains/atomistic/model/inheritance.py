"""Carries the options and weights of a pretrained model over to a new run. Types are matched by name."""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from runner.config.binding import differences
from runner.contracts import OptionError
from runner.domains.atomistic.config.models import DESCRIPTOR, revise, revise_section
from runner.domains.atomistic.graph import GraphRules, Tensors
from runner.domains.atomistic.model.family import Pretrained, parse_options
from runner.domains.atomistic.model.heads import output_fields

HEAD_SIZES = ("numb_fparam", "numb_aparam", "numb_dos", "task_dim", "property_name", "type")


class Inheritance:
    """Finds the `options` under which the pretrained weights predict what they did, and adapts the weights.

    It serves models that consist of a `descriptor` and a `Head`. `rules_of` is the family's `neighbours`, and
    `given` holds the options of the config.
    """

    type_axes: ClassVar[dict[str, int]] = {
        r"fitting\.(bias|spread|observed)": 1,
        r"descriptor\.type_embedding\.weight": 1,
    }
    """For patterns of tensor names, how many leading axes run over the types, companions included if any."""

    def __init__(
        self, rules_of: Callable[[Any], Any], given: Any, type_map: list[str], pretrained: Pretrained
    ) -> None:
        self.given, self.type_map = given, type_map
        self.before = rules_of(parse_options(pretrained.recipe))
        """The pretrained model's rules, with its own type map."""
        self.saved = saved = self.with_new_types(self.before.options)
        """The pretrained model's options, carried over to the new type map."""
        self.keeps_head = (
            saved.fitting.type in pretrained.heads
            and given.fitting.type in (None, saved.fitting.type)
            and given.fitting.property_name in (None, saved.fitting.property_name)
        )
        options = revise(given, type_map=type_map)
        if pretrained.takes_architecture:
            options = self._with_architecture(options)
        elif self.keeps_head:
            options = self._with_head_sizes(options)
        self.adds_types = not set(type_map) <= set(self.before.type_map)
        if self.adds_types and saved.spin.use_spin and given.spin.use_spin is None:
            raise OptionError(
                "model.spin.use_spin",
                None,
                "the pretrained model has spins, and this run adds types. Give true or false for each of "
                f"{type_map}.",
            )
        self.options = self.with_saved_sizes(options)
        self._refuse_other_descriptor(rules_of(self.options), rules_of(saved), pretrained.recipe["_target_"])

    def moved(self, values: Any, new_value: Any) -> list[Any]:
        """Returns values by pretrained type in the order of the new type map. New types get `new_value`."""
        by_name = dict(zip(self.before.type_map, np.asarray(values).tolist(), strict=False))
        return [by_name.get(name, new_value) for name in self.type_map]

    def named(self, types: Sequence[int | str]) -> list[str]:
        """Returns the names of types that a pretrained option gives by name or by index."""
        return [self.before.type_map[self.before.type_index("type_map", each)] for each in types]

    def with_new_types(self, options: Any) -> Any:
        """Returns the pretrained options, with all that they say by type carried over to the new type map."""
        before, type_map = self.before, self.type_map
        changes: dict[str, Any] = {}
        changes["atom_exclude_types"] = [n for n in self.named(options.atom_exclude_types) if n in type_map]
        changes["preset_out_bias"] = {n: v for n, v in options.preset_out_bias.items() if n in type_map}
        if isinstance(options.fitting.scale, list):
            options = revise_section(options, "fitting", scale=self.moved(options.fitting.scale, 1.0))
        if (scale := before.spin_scale) is not None:
            magnetic = self.moved(scale > 0, False)
            options = revise_section(options, "spin", use_spin=magnetic, virtual_scale=self.moved(scale, 0.0))
        # The set-up decides the vacuum energies, from those that the config gives and from the data.
        return revise(options, type_map=type_map, vacuum_energies=self.given.vacuum_energies, **changes)

    def with_saved_sizes(self, options: Any) -> Any:
        """Returns the options with the pretrained values for all that the data would otherwise decide."""
        return revise(options, spin=self.saved.spin if options.spin.use_spin is None else options.spin)

    def replaces_saved(self, given: Any) -> dict[str, Any]:
        """Returns, for the options that `init.architecture` lets the config replace, whether it does."""
        return {
            "atom_exclude_types": given.atom_exclude_types,
            "preset_out_bias": given.preset_out_bias,
            "spin": given.spin.use_spin is not None,
        }

    def _with_architecture(self, given: Any) -> Any:
        """Returns the saved options, except those that bind no kept weight and those that `given` adds."""
        is_set = self.replaces_saved(given)
        changes = {}
        for key, (_, rules) in self.saved.declared().items():
            is_free = not rules.binds or ("fitting" in rules.binds and not self.keeps_head)
            if key in given.declared() and (is_free or is_set.get(key)):
                changes[key] = getattr(given, key)
        options = revise(self.saved, **changes)
        if (default := given.fitting.default_fparam) is not None:
            options = revise_section(options, "fitting", default_fparam=default)
        return options

    def _with_head_sizes(self, options: Any) -> Any:
        """Takes from the saved head what `options` would leave to the data."""
        head, saved = options.fitting, self.saved.fitting
        sizes = {key: getattr(saved, key) for key in HEAD_SIZES if getattr(head, key) is None}
        if head.default_fparam:
            sizes.pop("numb_fparam", None)
        if head.dim_case_embd == saved.dim_case_embd:
            sizes |= {"cases": saved.cases, "case_index": saved.case_index}
        return revise_section(options, "fitting", **sizes)

    def compare_by_type(self, ours: Any, theirs: Any, old: list[int]) -> dict[str, bool]:
        """Returns whether each of the descriptor's options by type is as saved, for the `old` types."""
        if ours.spin_scale is None or theirs.spin_scale is None:
            return {}
        return {"spin": np.array_equal(ours.spin_scale[old], theirs.spin_scale[old])}

    def _refuse_other_descriptor(self, ours: GraphRules, theirs: GraphRules, target: str) -> None:
        """Compares the options with the saved ones. Those by type count only for the pretrained types."""
        old = [self.type_map.index(name) for name in self.before.type_map if name in self.type_map]
        used, saved = ({"_target_": target, **rules.options.as_dict()} for rules in (ours, theirs))
        same = {
            each.key: False
            for each in differences(used, saved)
            if each.rules and not each.rules.adapted and set(DESCRIPTOR) <= set(each.rules.binds)
        }
        for key, is_same in (same | self.compare_by_type(ours, theirs, old)).items():
            if not is_same:
                problem = (
                    f"the saved weights were trained with {saved[key]}, and would predict something "
                    "else. Use that value, or init.architecture=true."
                )
                raise OptionError(f"model.{key}", used[key], problem)

    def new_indices(self, with_companions: bool) -> dict[int, int]:
        """Maps the index of each pretrained type that is kept to its index in the new type map."""
        old, new = self.before.type_map, self.type_map
        indices = {index: new.index(name) for index, name in enumerate(old) if name in new}
        if with_companions and self.before.spin_scale is not None:
            indices |= {i + len(old): j + len(new) for i, j in indices.items()}
        return indices

    def adapt_weights(self, weights: Tensors, model: Any) -> Tensors:
        """Returns the weights in the model's order of types. A new type keeps its values in `model`."""
        fresh = model.state_dict()
        has_same_head = output_fields(self.saved.fitting) == output_fields(model.options.fitting)
        result = {}
        for name, tensor in weights.items():
            axes = sum(count for pattern, count in self.type_axes.items() if re.fullmatch(pattern, name))
            if name.startswith("fitting.") and not has_same_head:
                continue  # Equal shapes would be a coincidence. Left out, it is reported as missing.
            if axes and name in fresh and fresh[name].shape[axes:] == tensor.shape[axes:]:
                index = self.new_indices(with_companions=len(tensor) > len(self.before.type_map))
                old, new = (
                    torch.meshgrid([torch.tensor(list(each), dtype=torch.int64)] * axes, indexing="ij")
                    for each in (index, index.values())
                )
                result[name] = fresh[name].index_put(new, tensor[old].to(fresh[name]))
            elif name == "fitting.scale":
                result[name] = fresh[name].clone()  # It holds an option, and nothing that was learnt.
            else:
                result[name] = tensor
        return result


def changes_of_head(before: GraphRules, now: GraphRules) -> dict[str, tuple[Any, Any]]:
    """Returns both values of each option under which a kept fitting net would predict something else.

    Options by type count only for the types that both models have.
    """
    common = [name for name in before.type_map if name in now.type_map]

    def values(rules: GraphRules) -> dict[str, Any]:
        options, types = rules.options, [rules.type_map.index(name) for name in common]
        scales = rules.per_type("fitting.scale", options.fitting.scale)[types].tolist()
        return {
            "fitting.scale": scales[0] if len(set(scales)) == 1 else scales,
            "atom_exclude_types": [rules.type_map[each] for each in types if not rules.has_output[each]],
            "short_range.zbl": rules.trains_with_wall and options.short_range.has_wall,
        }

    old, new = values(before), values(now)
    return {key: (old[key], new[key]) for key in old if old[key] != new[key]}
