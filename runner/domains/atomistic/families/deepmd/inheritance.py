"""Carries the options and weights of a pretrained model over to a new run. Types are matched by name."""

import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runner.config.binding import differences
from runner.contracts import OptionError
from runner.domains.atomistic.config.models import DESCRIPTOR, revise, revise_section
from runner.domains.atomistic.families.deepmd.slots import SlotRules
from runner.domains.atomistic.graph import Tensors
from runner.domains.atomistic.model import Pretrained, output_fields, parse_options

log = logging.getLogger(__name__)

HEAD_SIZES = ("numb_fparam", "numb_aparam", "numb_dos", "task_dim", "property_name", "type")
BY_TYPE = re.compile(r"fitting\.(bias|spread|observed)")
BY_NODE_TYPE = re.compile(r"descriptor\.(environment\.(mean|std)|type_embedding\.weight)")


class DeepmdInheritance:
    """Finds the `options` under which the pretrained weights predict what they did, and adapts the weights.

    `rules_of` is the family's `neighbours`, and `given` holds the options of the config.
    """

    def __init__(
        self, rules_of: Callable[[Any], SlotRules], given: Any, type_map: list[str], pretrained: Pretrained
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
        if not set(type_map) <= set(self.before.type_map):
            if saved.spin.use_spin and given.spin.use_spin is None:
                raise OptionError("model.spin.use_spin", None, f"say which of {type_map} are magnetic.")
            if options.short_range.grid and options.short_range.table is None:
                raise OptionError("model.short_range.table", None, f"give one for all pairs of {type_map}.")
        self.options = self.with_saved_slots(options)
        self._refuse_other_descriptor(rules_of(self.options), rules_of(saved), pretrained.recipe["_target_"])

    def moved(self, values: Any, new_value: Any) -> list[Any]:
        """Returns values by pretrained type in the order of the new type map. New types get `new_value`."""
        by_name = dict(zip(self.before.type_map, np.asarray(values).tolist(), strict=False))
        return [by_name.get(name, new_value) for name in self.type_map]

    def with_new_types(self, options: Any) -> Any:
        """Returns the pretrained options, with all that they say by type carried over to the new type map."""
        before, type_map = self.before, self.type_map

        def named(types: Sequence[int | str]) -> list[str]:
            return [before.type_map[before.type_index("type_map", each)] for each in types]

        changes: dict[str, Any] = {
            key: [named(pair) for pair in getattr(options, key) if set(named(pair)) <= set(type_map)]
            for key in ("exclude_types", "pair_exclude_types")
        }
        changes["atom_exclude_types"] = [n for n in named(options.atom_exclude_types) if n in type_map]
        changes["preset_out_bias"] = {n: v for n, v in options.preset_out_bias.items() if n in type_map}
        if isinstance(options.fitting.scale, list):
            options = revise_section(options, "fitting", scale=self.moved(options.fitting.scale, 1.0))
        if (scale := before.spin_scale) is not None:
            magnetic = self.moved(scale > 0, False)
            options = revise_section(options, "spin", use_spin=magnetic, virtual_scale=self.moved(scale, 0.0))
        # The set-up decides the vacuum energies, from those that the config gives and from the data.
        return revise(options, type_map=type_map, vacuum_energies=self.given.vacuum_energies, **changes)

    def with_saved_slots(self, options: Any) -> Any:
        """Returns the options with the pretrained values for all that the data would otherwise decide."""
        return revise(
            options,
            sel=self.saved.sel if isinstance(options.sel, str) else options.sel,
            spin=self.saved.spin if options.spin.use_spin is None else options.spin,
            keep_all_neighbours=self.given.keep_all_neighbours is not False,
        )

    def _with_architecture(self, given: Any) -> Any:
        """Returns the saved options, except those that bind no kept weight and those that `given` adds."""
        is_set = {
            "short_range": given.short_range.blends,
            "data_stat_protect": given.data_stat_protect != given.defaults()["data_stat_protect"],
            # With blocks by type, there is a fitting net for each type that has an output.
            "atom_exclude_types": given.atom_exclude_types and not self.before.blocks_by_type,
            "preset_out_bias": given.preset_out_bias,
            "spin": given.spin.use_spin is not None,
        }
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

    def _refuse_other_descriptor(self, ours: SlotRules, theirs: SlotRules, target: str) -> None:
        """Compares the options with the saved ones. Those by type count only for the pretrained types."""
        old = [self.type_map.index(name) for name in self.before.type_map if name in self.type_map]
        pairs = np.ix_(old, old)
        used, saved = ({"_target_": target, **rules.options.as_dict()} for rules in (ours, theirs))
        same = {
            each.key: False
            for each in differences(used, saved)
            if each.rules and not each.rules.adapted and set(DESCRIPTOR) <= set(each.rules.binds)
        }
        same["sel"] = np.array_equal(ours.slots, theirs.slots)
        same["exclude_types"] = np.array_equal(ours.silenced[pairs], theirs.silenced[pairs])
        same["pair_exclude_types"] = np.array_equal(ours.emptied[pairs], theirs.emptied[pairs])
        if ours.spin_scale is not None and theirs.spin_scale is not None:
            same["spin"] = np.array_equal(ours.spin_scale[old], theirs.spin_scale[old])
        for key, is_same in same.items():
            if not is_same:
                problem = (
                    f"the saved weights were trained with {saved[key]}, and would predict something "
                    "else. Use that value, or init.architecture=true."
                )
                raise OptionError(f"model.{key}", used[key], problem)
        same_head = {
            "fitting.scale": self.options.fitting.scale == self.saved.fitting.scale,
            "atom_exclude_types": np.array_equal(ours.has_output[old], theirs.has_output[old]),
        }
        for key, is_same in same_head.items():
            if self.keeps_head and not is_same:
                log.warning(
                    "model.%s differs from that of init_from, so its head predicts something else here.", key
                )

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
        types, nodes = self.new_indices(False), self.new_indices(True)
        has_same_head = output_fields(self.saved.fitting) == output_fields(model.options.fitting)
        # A pair energy learns nothing, so a given one may replace the saved one, or be the first.
        blend = self.options.short_range
        has_new_pair_energy = blend.blends and (blend.zbl or blend.table is not None)
        result = {}
        for name, tensor in weights.items():
            index = nodes if BY_NODE_TYPE.fullmatch(name) else types
            is_table = BY_NODE_TYPE.fullmatch(name) or BY_TYPE.fullmatch(name)
            if name.startswith("fitting.") and not has_same_head:
                continue  # Equal shapes would be a coincidence. Left out, it is reported as missing.
            if name.startswith("short_range.") and has_new_pair_energy:
                continue
            if is_table and name in fresh and fresh[name].shape[1:] == tensor.shape[1:]:
                result[name] = fresh[name].clone()
                result[name][list(index.values())] = tensor[list(index)].to(fresh[name])
            elif name == "fitting.scale":
                result[name] = fresh[name].clone()  # It holds an option, and nothing that was learnt.
            elif name == "short_range.coefficients":
                order = sorted(types, key=types.__getitem__)
                result[name] = tensor[order][:, order]
            else:
                result[name] = tensor
        if has_new_pair_energy:
            result |= {name: t.clone() for name, t in fresh.items() if name.startswith("short_range.")}
        return result
