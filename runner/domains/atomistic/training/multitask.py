"""Sets several tasks up together: one type map, the statistics of shared modules, and the case codes."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from runner.config.binding import refuse_conflicts
from runner.contracts import InputError, Member, OptionError, Statistics
from runner.domains.atomistic.config.models import revise_section
from runner.domains.atomistic.training.setup import Setup, TaskSpec, family_for
from runner.domains.atomistic.training.sizing import DataContents
from runner.domains.atomistic.training.survey import merge_surveys

log = logging.getLogger(__name__)


class MultiTaskSetup:
    """Makes the `Setup` of every task of a run. A run with a single task has it under the name "".

    `members` holds the model config and the probability of each task that `specs` describes, and `shared`
    the paths of the modules that they share.
    """

    def __init__(
        self, specs: Mapping[str, TaskSpec], members: Mapping[str, Member], shared: Sequence[str]
    ) -> None:
        if "fitting" in shared:
            raise InputError(
                "shared: 'fitting' holds each task's own output bias. Share fitting.nets and fitting.inputs."
            )
        self.specs, self.members, self.shared = specs, members, shared
        self.setups: dict[str, Setup] = {}

    def setup(self, name: str, statistics: Statistics) -> Setup:
        """Returns one task's finished set-up. The first call surveys the data of all tasks."""
        if not self.setups:
            type_map = self._choose_type_map()
            for each, spec in self.specs.items():
                self.setups[each] = Setup(spec, self.members[each].model, type_map, statistics)
            if name:
                self._assign_cases()
                self._pool_statistics()
            for setup in self.setups.values():
                setup.finish(self._shares("descriptor"))
        return self.setups[name]

    def _choose_type_map(self) -> list[str]:
        """Returns the given type map, or else the types of `init_from`, the data and published weights."""
        models = [self.members[name].model for name in self.specs]
        if given := [list(map(str, model["type_map"])) for model in models if model.get("type_map")]:
            for other in given:
                if other != given[0]:
                    problem = f"another task has {given[0]}. Give all tasks the same."
                    raise OptionError("model.type_map", other, problem)
            return given[0]
        specs = self.specs.values()
        sets = DataContents([source for spec in specs for source in spec.train]).sets
        saved = [spec.pretrained.recipe for spec in specs if spec.pretrained]
        inherited = [name for recipe in saved for name in recipe.get("type_map") or ()]
        unnamed = [frames for frames in sets if frames.names is None]
        if inherited and unnamed:
            is_a_guess = len(set(inherited)) > 1 and not all(map(str.isdigit, inherited))
            if is_a_guess and not any(spec.reads_data_as_before for spec in specs):
                raise InputError(
                    f"{unnamed[0].path} has no type_map.raw. Add one. Or, if its numbers are those of the "
                    f"pretrained model, give 'model.type_map=[{','.join(dict.fromkeys(inherited))}]'."
                )
            log.warning("%s has no type_map.raw. Its types are taken to be %s.", unnamed[0].path, inherited)
        names = inherited + [name for frames in sets for name in frames.names or ()]
        names += [name for model in models for name in family_for(model).published_types(model)]
        if not names:
            return [str(index) for index in range(max(frames.num_types for frames in sets))]
        return list(dict.fromkeys(names))

    def _shares(self, path: str) -> bool:
        """Returns whether any of that module is shared. A type embedding needs only the type map."""
        parts = set(self.shared) - {"descriptor.type_embedding"}
        return any(f"{part}.".startswith(f"{path}.") for part in parts)

    def _pool_statistics(self) -> None:
        """Gives all tasks the same surveys for the modules that they share."""
        setups = self.setups.values()
        shares_head = self._shares("fitting.nets") or self._shares("fitting.inputs")
        if shares_head or self._shares("descriptor"):
            # The statistics of unlike descriptors or inputs could not be pooled.
            refuse_conflicts(
                {n: s.family.recipe(s.target, s.options) for n, s in self.setups.items()}, self.shared
            )
        if self._shares("descriptor"):
            if len({setup.target for setup in setups}) > 1:
                raise InputError(
                    "shared: the tasks' descriptors are of different kinds. Give all tasks the same."
                )
            merges = next(iter(setups)).rules.merges
            geometry = merge_surveys([setup.survey for setup in setups], merges)
            all_splits = merge_surveys([setup.all_splits for setup in setups], merges)
            for setup in setups:
                setup.pooled = setup.pooled | geometry
                setup.all_splits = all_splits
        if shares_head:
            self._pool_inputs()

    def _pool_inputs(self) -> None:
        """Merges the moments of `fparam` and `aparam`, with each task's data weighted by its probability."""
        weighted = []
        for name, setup in self.setups.items():
            chance = self.members[name].probability
            keys = setup.survey.keys() & {"fparam", "aparam"}
            weighted.append({key: setup.survey[key] * [[chance], [1], [chance]] for key in keys})
        inputs = merge_surveys(weighted)
        if inputs and not self._shares("fitting.inputs"):
            raise InputError(
                f"shared: add fitting.inputs, which standardises the {min(inputs)} that the shared fitting "
                "nets read."
            )
        # Weighted counts may be below 1, which `deviation` would take for too few values.
        inputs = {key: np.stack([m[0] / m[0], m[1], m[2] / m[0]]) for key, m in inputs.items()}
        for setup in self.setups.values():
            setup.pooled = setup.pooled | inputs

    def _assign_cases(self) -> None:
        """Gives each task its one-hot code. Pretrained tasks keep theirs, and the others follow by name."""
        coded = {name: setup for name, setup in self.setups.items() if setup.options.fitting.dim_case_embd}
        taken = [case for setup in coded.values() for case in setup.options.fitting.cases]
        cases = list(dict.fromkeys([*taken, *sorted(coded)]))
        for name, setup in coded.items():
            fitting = setup.options.fitting
            if fitting.case_index and not fitting.cases:
                raise OptionError(
                    "model.fitting.case_index",
                    fitting.case_index,
                    "a multi-task run sets it for each task. Remove it.",
                )
            if len(cases) > fitting.dim_case_embd and not fitting.cases:
                problem = f"must be at least {len(cases)}, which is the number of tasks."
                raise OptionError("model.fitting.dim_case_embd", fitting.dim_case_embd, problem)
            placed = cases[: fitting.dim_case_embd]
            if name in placed:
                setup.options = revise_section(
                    setup.options, "fitting", cases=placed, case_index=placed.index(name)
                )
        if not any(spec.is_trained for spec in self.specs.values()):
            self._refuse_equal_codes(coded)

    def _refuse_equal_codes(self, coded: Mapping[str, Setup]) -> None:
        """Refuses tasks that one fitting net could not tell apart. With their own nets, they need no code."""
        users: dict[int, str] = {}
        for name, setup in coded.items():
            fitting = setup.options.fitting
            other = users.setdefault(fitting.case_index, name)
            if other != name and self._shares("fitting.nets"):
                raise InputError(
                    f"tasks.{name}: all {fitting.dim_case_embd} case codes of the pretrained model are "
                    f"taken, so tasks {other} and {name} would have the same one. Start each from a saved "
                    "task of its own with tasks.NAME.branch, or do not share fitting.nets."
                )
