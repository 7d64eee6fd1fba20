"""The set-up of DeePMD's models: their slots, environment statistics, embedding table and pair table."""

import logging
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from runner.config.recipes import arguments_of, options_class
from runner.contracts import Arrays, Forward, InputError, OptionError, Recipe, Statistics, deviation
from runner.domains.atomistic import sizing
from runner.domains.atomistic.data.frames import HESSIAN
from runner.domains.atomistic.edges import rules_of
from runner.domains.atomistic.graph_builder import build_graph
from runner.domains.atomistic.inheritance import inherit, reindex
from runner.domains.atomistic.model.short_range import read_pair_table
from runner.domains.atomistic.options import Dpa3Options
from runner.domains.atomistic.options.models import DeepmdOptions
from runner.domains.atomistic.padding import Padding
from runner.domains.atomistic.setup import Plan, Setup
from runner.domains.atomistic.slot_statistics import (
    EdgeSurveyor,
    SlotSurveyor,
    choose_edge_sel,
    choose_sel,
    choose_table,
    environment_statistics,
)
from runner.domains.atomistic.slots import SlotRules
from runner.domains.atomistic.vacuum import choose_vacuum_energies

log = logging.getLogger(__name__)

TABLE_CHECK_STEPS = 100
TABLE_CHECK_ATOMS = 200


def deepmd_options(recipe: Recipe) -> DeepmdOptions | None:
    """None for any other model."""
    declared = options_class(recipe["_target_"]) if recipe["_target_"].startswith("runner.") else None
    try:
        return (
            declared.parse(arguments_of(recipe)) if declared and issubclass(declared, DeepmdOptions) else None
        )
    except OptionError as error:
        raise error.within("model") from None


class DeepmdSetup(Setup):
    options: DeepmdOptions
    rules: SlotRules
    surveyor_class: type[SlotSurveyor] = SlotSurveyor
    pair_table: np.ndarray | None = None

    def first_rules(
        self, type_map: list[str], contents: sizing.Contents, statistics: Statistics
    ) -> SlotRules:
        plan, options = self.plan, deepmd_options(self.plan.model)
        assert options is not None
        if plan.origin is None:
            options = sizing.revise(options, "model", type_map=type_map)
        elif origin := deepmd_options(plan.origin):
            self._origin = origin
            options = inherit(options, origin, type_map, plan.loss.heads, plan.takes_architecture)
        else:
            raise InputError(
                f"init_from holds a {plan.origin['_target_']}, which is none of DeePMD's models."
            )
        options = sizing.revise(options, "model", vacuum_energies=None)
        options = sizing.complete_head(options, plan.loss, contents, statistics)
        given = plan.model.get("vacuum_energies")
        vacuum_energies = choose_vacuum_energies(rules_of(options), given, plan.train, plan.origin)
        for name, field in (("fparam", "numb_fparam"), ("aparam", "numb_aparam")):
            is_unasked = plan.model.get("fitting", {}).get(field) is None
            if is_unasked and name in contents.array_names and not getattr(options.fitting, field):
                cure = f"give model.fitting.{field} and init.fresh=[fitting], without init.architecture"
                log.warning("The data's %s is ignored, as init_from took none. To use it, %s.", name, cure)
        return rules_of(sizing.revise(options, "model", vacuum_energies=vacuum_energies))

    def finish(self, shares_descriptor: bool = False) -> None:
        """Chooses the sizes that tasks may have in common, from `pooled` and `extremes`."""
        rules = rules_of(self.options)
        changes = self._sizes(rules, shares_descriptor) | {
            "short_range": self._read_pair_table(rules, self.extremes)
        }
        self.options = options = sizing.revise(self.options, "model", **changes)
        self.rules = self.finder.rules = rules_of(options)
        self.recipe = options.as_recipe()
        log.info("Types %s, sel %s, head %s", rules.type_map, options.sel, options.fitting.type)
        for field in rules.inputs():
            log.info("The model takes %s (%d wide) from the data", field.name, field.width)

    def _sizes(self, rules: SlotRules, shares_descriptor: bool) -> dict[str, Any]:
        num_frames = sum(map(len, self.plan.train))
        sel = choose_sel(rules, self.pooled, self.extremes, self.plan.is_trained)
        table = choose_table(rules, self.survey, num_frames, self._table_obstacle(shares_descriptor))
        self.padding = Padding(rules, self.survey, num_frames)
        self.inspect_every_steps = TABLE_CHECK_STEPS if table["tabulate"] else None
        return {"sel": sel, **table}

    def _table_obstacle(self, shares_descriptor: bool) -> str | None:
        if shares_descriptor:
            return "a shared descriptor, as it is sized on one task's frames"
        if self.plan.loss.moves_atoms:
            return "noisy frames, whose distances have no lower bound"
        return "a Hessian loss" if any(term.label == HESSIAN for term in self.train.terms) else None

    def _read_pair_table(self, rules: SlotRules, everything: Arrays) -> Any:
        """Returns the short-range options with the table's grid in place of its path."""
        options = rules.options.short_range
        if options.table is None:
            return options
        self.pair_table = table = read_pair_table(options.table, rules.type_map)
        if (shortest := everything["min_distance"][0]) < table[0, 0]:
            raise InputError(
                f"{options.table}: starts at {table[0, 0]} Å, but the data reaches {shortest:.4g} Å."
            )
        grid = [float(table[0, 0]), float(table[-1, 0]), len(table)]
        return sizing.revise(options, "model.short_range", table=None, grid=grid)

    def initialise(self, model: Any) -> None:
        super().initialise(model)
        environment = model.descriptor.environment
        buffers = [environment.mean, environment.std]
        values = [*environment_statistics(self.pooled, self.rules)]
        for name, standardise in model.fitting.inputs.items():
            buffers += [standardise.mean, standardise.std]
            values += [
                self.pooled[name][1],
                deviation(self.pooled[name]).clip(min=self.options.data_stat_protect),
            ]
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(torch.from_numpy(value))
        if self.pair_table is not None:
            model.short_range.fill(self.pair_table)

    def reindex(self, weights: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
        weights = reindex(weights, self._origin, model)
        if self.options.short_range.zbl or self.pair_table is not None:
            # A pair energy learns nothing, so the given one may replace the origin's or be the first.
            weights = {name: t for name, t in weights.items() if not name.startswith("short_range.")}
            weights |= {n: t.clone() for n, t in model.short_range.state_dict(prefix="short_range.").items()}
        return weights

    def inspect(self, model: Forward, to_device: Callable[[Any], Any]) -> dict[str, float]:
        """Checks the embedding table on evenly spaced training frames, and refines it if need be."""
        frames = []
        for source in self.plan.train:
            count = int(np.clip(TABLE_CHECK_ATOMS // source.sizes().mean(), 1, len(source)))
            samples = source.read(np.linspace(0, len(source) - 1, count).astype(int).tolist())
            frames += [self.train.reader.read(sample) for sample in samples]
        graph = to_device(build_graph(frames, self.finder, torch.float32))
        return {name: float(value) for name, value in model(graph, check_table=True).items()}


class Dpa3Setup(DeepmdSetup):
    surveyor_class = EdgeSurveyor

    def first_rules(
        self, type_map: list[str], contents: sizing.Contents, statistics: Statistics
    ) -> SlotRules:
        rules = super().first_rules(type_map, contents, statistics)
        keeps_all = rules.options.keep_all_neighbours is not False
        return rules_of(sizing.revise(rules.options, "model", keep_all_neighbours=keeps_all))

    def _sizes(self, rules: SlotRules, shares_descriptor: bool) -> dict[str, Any]:
        return choose_edge_sel(cast(Dpa3Options, rules.options), self.pooled, self.extremes)


def setup_for(plan: Plan) -> type[Setup]:
    if not (options := deepmd_options(plan.model)):
        return Setup
    is_inherited = plan.origin and plan.takes_architecture
    options = deepmd_options(plan.origin) if plan.origin and is_inherited else options
    return Dpa3Setup if isinstance(options, Dpa3Options) else DeepmdSetup
