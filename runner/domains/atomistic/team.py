"""What the tasks settle together: the type map, `sel`, the statistics of shared parts, the case codes."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from runner.config.binding import refuse_conflicts
from runner.contracts import Arrays, InputError, OptionError, Statistics
from runner.domains.atomistic import sizing
from runner.domains.atomistic.deepmd_setup import DeepmdSetup, setup_for
from runner.domains.atomistic.setup import Plan, Setup, choose_type_map
from runner.domains.atomistic.survey import GEOMETRY, merge_surveys

log = logging.getLogger(__name__)


class Team:
    def __init__(
        self, plans: Mapping[str, Plan], chances: Mapping[str, float], shared: Sequence[str]
    ) -> None:
        if "fitting" in shared:
            raise InputError(
                "shared: 'fitting' holds each task's own output bias. Share fitting.nets and fitting.inputs."
            )
        self.plans, self.chances, self.shared = plans, chances, shared
        self._setups: dict[str, Setup] = {}

    def setup(self, name: str, statistics: Statistics) -> Setup:
        """The first call surveys the data of all tasks."""
        if not self._setups:
            self._setups = self._settle(statistics)
        return self._setups[name]

    def _shares(self, path: str) -> bool:
        """Whether any of that module is shared, besides a type embedding, which needs only the type map."""
        parts = set(self.shared) - {"descriptor.type_embedding"}
        return any(f"{part}.".startswith(f"{path}.") for part in parts)

    def _settle(self, statistics: Statistics) -> dict[str, Setup]:
        type_map = choose_type_map(list(self.plans.values()))
        everyone = {name: setup_for(plan)(plan, type_map, statistics) for name, plan in self.plans.items()}
        setups = {name: setup for name, setup in everyone.items() if isinstance(setup, DeepmdSetup)}
        if setups and "" not in setups:
            self._agree(setups)
        for setup in everyone.values():
            setup.finish(shares_descriptor=self._shares("descriptor"))
        return everyone

    def _agree(self, setups: Mapping[str, DeepmdSetup]) -> None:
        self._assign_cases(setups)
        # Statistics of unlike descriptors or inputs could not be pooled.
        refuse_conflicts({name: setup.options.as_recipe() for name, setup in setups.items()}, self.shared)
        if self._shares("descriptor"):
            if len({type(setup.options) for setup in setups.values()}) > 1:
                raise InputError("shared: the tasks' descriptors are of different kinds. Give all the same.")
            geometry = merge_surveys([setup.survey for setup in setups.values()], GEOMETRY)
            extremes = merge_surveys([setup.extremes for setup in setups.values()])
            for setup in setups.values():
                setup.pooled, setup.extremes = setup.pooled | geometry, extremes
        if self._shares("fitting.nets") or self._shares("fitting.inputs"):
            self._pool_inputs(setups)

    def _pool_inputs(self, setups: Mapping[str, DeepmdSetup]) -> None:
        weighted: list[Arrays] = [
            {
                key: setup.survey[key] * np.array([[self.chances[name]], [1], [self.chances[name]]])
                for key in ("fparam", "aparam")
                if key in setup.survey
            }
            for name, setup in setups.items()
        ]
        inputs = merge_surveys(weighted)
        if inputs and not self._shares("fitting.inputs"):
            raise InputError(f"shared: add fitting.inputs, which scales the shared nets' {min(inputs)}.")
        # Weighted counts may be below 1, which `deviation` would take for too few values.
        inputs = {key: np.stack([m[0] / m[0], m[1], m[2] / m[0]]) for key, m in inputs.items()}
        for setup in setups.values():
            setup.pooled = setup.pooled | inputs

    def _assign_cases(self, setups: Mapping[str, DeepmdSetup]) -> None:
        """Tasks of the model that this one starts from keep their codes. The others follow by sorted name."""
        coded = {name: setup for name, setup in setups.items() if setup.options.fitting.dim_case_embd}
        taken = [case for setup in coded.values() for case in setup.options.fitting.cases]
        cases = list(dict.fromkeys([*taken, *sorted(coded)]))
        for name, setup in coded.items():
            fitting = setup.options.fitting
            if fitting.case_index and not fitting.cases:
                raise OptionError("model.fitting.case_index", fitting.case_index, "tasks get theirs by name.")
            if len(cases) > fitting.dim_case_embd and not fitting.cases:
                problem = f"needs a position for each of the {len(cases)} tasks."
                raise OptionError("model.fitting.dim_case_embd", fitting.dim_case_embd, problem)
            if name in (placed := cases[: fitting.dim_case_embd]):
                fitting = sizing.revise(fitting, "model.fitting", cases=placed, case_index=placed.index(name))
                setup.options = sizing.revise(setup.options, "model", fitting=fitting)
            else:
                log.warning(
                    "No case code is free, so task %s has that of %s.", name, cases[fitting.case_index]
                )
