"""The base of the data objects of fields. It checks that one model fits all data, and makes the task."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runner.contracts import Data, InputError, Task
from runner.domains.pde.description import FieldDescription
from runner.domains.pde.matching import Matcher
from runner.domains.pde.options import FieldDataOptions, FilesOptions, SteppingOptions
from runner.domains.pde.rollout import TrajectoryTask
from runner.domains.pde.source import FieldSource
from runner.domains.pde.task import FieldTask

_SHARED_KEYS = (
    "channels_first",
    "mask_input",
    "history",
    "rollout_steps",
    "predict_change",
    "time_tolerance",
)
"""The options that shape the model, and so must be the same in all sources of a mix."""


class FieldData(Data):
    """A data set of fields. A subclass sets `options` and the splits."""

    train: FieldSource
    val: FieldSource | None = None
    test: FieldSource | None = None
    options: FieldDataOptions

    @property
    def matcher(self) -> Matcher:
        """Compares this data with other data and with a model, as strictly as the options ask."""
        options = self.options
        return Matcher(getattr(options, "refuse_ambiguous", True), getattr(options, "time_tolerance", None))

    def description(self) -> FieldDescription:
        """Returns all that the task needs to know about this data set."""
        options = self.options
        return FieldDescription(
            train=self.train,
            val=self.val,
            test=self.test,
            channels_first=options.channels_first,
            normalises_coordinates=isinstance(options, FilesOptions) and options.normalise_coordinates,
            symmetries=options.symmetries,
            vectors=options.vectors,
            mask_input=getattr(options, "mask_input", None),
            fill_values=getattr(options, "fill_values", ()),
            location=getattr(options, "location", None),
            matcher=self.matcher,
            stepping=options if isinstance(options, SteppingOptions) else None,
        )

    def task(self, loss: Any, datasets: Mapping[str, Any]) -> Task:
        form, descriptions = self.description().form, {}
        for name, data in datasets.items():
            if not isinstance(data, FieldData):
                raise InputError(
                    f"data.sources.{name} is not field data, so it cannot be mixed with field data. Train "
                    "it as a separate task, under `tasks`."
                )
            descriptions[name] = data.description()
            # Where both sides state their times, the steps themselves are compared.
            are_timed = form.time_step and descriptions[name].form.time_step
            for key in _SHARED_KEYS if are_timed else (*_SHARED_KEYS, "time_subsample"):
                if getattr(data.options, key, None) != getattr(self.options, key, None):
                    raise InputError(
                        f"data.sources.{name}: one model serves all sources. Give them the same {key}."
                    )
            for split in descriptions[name].splits:
                if not split.form.fits(form):
                    raise InputError(
                        f"data: one model cannot serve both {form} and {split.form}. All splits and sources "
                        "may differ only in the size of their grid."
                    )
        if len(datasets) > 1:
            matcher = replace(
                self.matcher, checks_names=all(d.matcher.checks_names for d in datasets.values())
            )
            matcher.check_all([(f"data.sources.{name}", each.form) for name, each in descriptions.items()])
        if isinstance(loss, Task):
            return loss
        if isinstance(self.options, SteppingOptions):
            return TrajectoryTask(loss, descriptions, self.options)
        return FieldTask(loss, descriptions)
