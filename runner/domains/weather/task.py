"""The task that trains one forecast model on any number of weather sources."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from runner.contracts import (
    Arrays,
    Batch,
    Draw,
    Forward,
    InputError,
    OptionError,
    Progress,
    Recipe,
    Statistics,
    derive_key,
)
from runner.domains.weather.clock import model_hours
from runner.domains.weather.data.masking import draw_mask
from runner.domains.weather.diagnostics import (
    SHOWN_MEMBERS,
    Example,
    has_spectrum,
    power_spectra,
    rank_shares,
    small_scales,
)
from runner.domains.weather.directions import circular_deviation, ensemble_mean, to_angles, to_components
from runner.domains.weather.forecasts import write_forecasts
from runner.domains.weather.form import COMPONENTS, field_name
from runner.domains.weather.model.inputs import Inputs
from runner.domains.weather.model.noise import WhiteNoise, forecast_seed
from runner.domains.weather.model.vocabulary import patch_size_on
from runner.domains.weather.scores import OBJECTIVE, finish_scores, sum_scores
from runner.domains.weather.setup import ForecastSetup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STATION_EXAMPLES, ENSEMBLE_EXAMPLES, GRID_EXAMPLES = 120, 48, 6
"""The number of samples that the plots use. Time series need many, rank histograms some, and spectra few."""


class ForecastBatch(NamedTuple):
    """The model's inputs for some samples of one source, with their targets and weights."""

    inputs: Inputs
    target: Tensor
    """The true states, (B, steps, F, H, W), in physical units and NaN where missing."""
    num_labels: np.ndarray
    """The number of cells with a target, (B, steps, F)."""
    area: Tensor
    """The weight of each cell. It broadcasts to (H, W)."""
    times: np.ndarray
    """The time of each sample's latest input, in seconds."""
    baselines: tuple[Tensor, ...]
    """Persistence and climatology, which broadcast to the target. Empty in training."""
    regions: dict[str, Tensor]
    """The (H, W) mask of each region. Empty in training."""
    turns: Tensor | None
    """A full turn for each field that is a direction and 0 for the others, (F, 1, 1). None in training."""


class ForecastTask(ForecastSetup):
    """Trains a model to forecast the next states, and scores it against persistence and climatology."""

    objective = OBJECTIVE

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        recipe = super().prepare(model, statistics)
        if any(data.form.grid.is_stations for data in self._datasets.values()):
            self.num_examples = STATION_EXAMPLES
        else:
            self.num_examples = ENSEMBLE_EXAMPLES if self._model.num_ensemble > 1 else GRID_EXAMPLES
        return recipe

    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        data = self._datasets[draw.source]
        form, series = data.form, data.series
        if len(samples[0].times) == form.history:  # An export asks for a batch even of the latest states.
            raise OptionError(
                "data.val_window",
                None,
                "this needs samples with a target, but only the latest states are open. Give the first and "
                "last day of validation.",
            )
        end = None
        if draw.training and data.options.rollout_growth:
            end = form.history + 1 + draw.step // data.options.rollout_growth
        times = np.stack([sample.times[:end] for sample in samples])
        before = [sample.states[: form.history] for sample in samples]
        after = [sample.states[form.history : end] for sample in samples]
        outputs = form.outputs.places_in(series.variables)
        history = _stack(before, form.inputs.places_in(series.variables), draw.dtype)
        target = _stack(after, outputs, draw.dtype)
        forcing = None
        if form.forcings.fields and len(after[0]) > 1:
            places = form.forcings.places_in(series.variables)
            forcing = _stack([states[:-1] for states in after], places, draw.dtype)
        if draw.training:
            self._mask_inputs(history, draw)
        hours = torch.from_numpy(model_hours(times, series.calendar))
        baselines = () if draw.training else self._baselines(draw.source, np.array(before), times, outputs)
        static = torch.from_numpy(series.static()).to(draw.dtype)
        inputs = Inputs(draw.source, form, history, static, hours, self._member_rows(draw), forcing)
        if data.boundary:
            rings = np.array([[data.boundary.at(time) for time in row[form.history :]] for row in times])
            inputs = inputs._replace(boundary=torch.from_numpy(rings).to(draw.dtype))
            target.masked_fill_(torch.from_numpy(form.ring), torch.nan)
        starts = times[:, form.history - 1]
        if self._model.has_noise:
            # Outside training, a start has the same members as in `predict`.
            seeds = draw.sample_keys if draw.training else [forecast_seed(self.seed, t) for t in starts]
            noise = WhiteNoise(seeds, range(self._model.num_ensemble), form.grid)
            inputs = inputs._replace(noise=torch.stack([noise[step] for step in range(target.shape[1])]))
        return ForecastBatch(
            inputs,
            target,
            np.count_nonzero(~np.isnan(target.numpy()), (3, 4)),
            torch.from_numpy(data.area),
            starts,
            baselines,
            {} if draw.training else {name: torch.from_numpy(mask) for name, mask in data.regions.items()},
            None if draw.training or data.turns is None else torch.from_numpy(data.turns),
        )

    def _mask_inputs(self, history: Tensor, draw: Draw) -> None:
        """Sets the parts of `history`, (B, T, F, H, W), that `data.masking` hides to NaN, in place."""
        data = self._datasets[draw.source]
        form, masking = data.form, data.options.masking
        if masking.spatial or masking.vertical or masking.variable:
            patch_size = patch_size_on(form.grid, self._model)
            for fields, seed in zip(history.numpy(), draw.sample_keys, strict=True):
                mask = draw_mask(derive_key(seed, "mask"), masking, form.inputs, form.grid.shape, patch_size)
                fields[:, mask] = np.nan

    def _member_rows(self, draw: Draw) -> Tensor:
        """Returns each member's row of the ensemble table.

        Training draws them, and evaluation takes the first.
        """
        size = self._model.num_ensemble
        if not (draw.training and self._model.has_table):
            return torch.arange(size)
        generator = np.random.default_rng(derive_key(draw.update_key, "members"))
        return torch.from_numpy(np.sort(generator.choice(self._model.ensemble_rows, size, replace=False)))

    def _baselines(
        self, source: str, history: np.ndarray, times: np.ndarray, places: list[int]
    ) -> tuple[Tensor, ...]:
        """Returns the forecasts of persistence and of climatology.

        Persistence is each cell's latest input, or else its climatology, so that it covers all cells.
        """
        data, later = self._datasets[source], times[:, history.shape[1] :]
        hours = torch.from_numpy(model_hours(later, data.series.calendar))
        climatology = self._climates[source].at(hours).take(places, 2)
        if data.climatology_file:
            fields, turns = data.form.with_angles.outputs, dict(data.form.directions)
            given = to_components(data.climatology_file.at(later), fields, turns)
            climatology = np.where(np.isnan(given), climatology, given)
        persistence = climatology
        for state in history.take(places, 2).swapaxes(0, 1):
            persistence = np.where(np.isnan(state[:, None]), persistence, state[:, None])
        return tuple(to_angles(torch.from_numpy(each), data.form) for each in (persistence, climatology))

    def _by_label(self, source: str, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self._datasets[source].series.labels.get(name, name): value for name, value in values.items()}

    def counts(self, batch: Batch) -> dict[str, float]:
        return self._by_label(
            batch.inputs.source, self._loss.counts(batch.num_labels, batch.inputs.form.outputs)
        )

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        return self._weights(progress.source)

    def _weights(self, source: str) -> dict[str, float]:
        return self._by_label(source, self._loss.variable_weights(self._datasets[source].form.outputs))

    def inputs(self, batch: Batch) -> Inputs:
        return batch.inputs

    def loss_from(self, output: Any, batch: Batch) -> dict[str, Tensor]:
        members, location, scale = output
        target, area = (batch.target - location) / scale, batch.area.to(members.dtype)
        sums = self._loss.sums(members.flatten(0, 1), target.flatten(0, 1), area, batch.inputs.form.outputs)
        return self._by_label(batch.inputs.source, sums)

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        if self._model.has_noise:
            raise InputError(
                "optimizer=lkf fits the members' mean, which removes their spread. Train an ensemble with "
                "another optimizer."
            )
        members, location, scale = model(batch.inputs)
        errors = (batch.target - location) / scale - members.mean(2)
        # A boolean index would wait for the device, to learn how many there are.
        counts = batch.num_labels.sum((1, 2)).tolist()
        places = torch.nonzero_static(~batch.target.isnan().flatten(), size=sum(counts))[:, 0]
        return list(errors.flatten().index_select(0, places).split(counts))

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """Returns sums keyed `[<region>/]<metric>`, and `/<term>` for each loss term's sum and count."""
        output, counts = model(batch.inputs), self.counts(batch)
        sums = {
            f"/{term}": torch.stack(
                [total.double(), torch.full_like(total, counts[term], dtype=torch.float64)]
            )
            for term, total in self.loss_from(output, batch).items()
        }
        members, target = _physical(output, batch)
        grid, is_fair = batch.inputs.form.grid, self._datasets[batch.inputs.source].options.fair_crps
        is_fair = self._model.has_noise if is_fair is None else is_fair
        persistence, climatology = batch.baselines
        areas = {"": batch.area} | {f"{name}/": batch.area * mask for name, mask in batch.regions.items()}
        for region, area in areas.items():
            found = sum_scores(
                members, target, persistence, climatology, area, turns=batch.turns, is_fair=is_fair
            )
            sums |= {region + key: value for key, value in found.items()}
        if has_spectrum(grid):
            spectra = power_spectra(members, target, climatology, batch.area, grid, batch.turns)
            sums["power"], sums["true_power"] = (small_scales(each, grid).sum(0) for each in spectra)
        return sums

    def _deviations(self, source: str) -> list[float]:
        """Returns the standard deviation in training of each scored field."""
        form, climate, deviations = self._datasets[source].form, self._climates[source], []
        for name, level in form.with_angles.outputs.members:
            if turn := dict(form.directions).get(name):
                sine, cosine = (climate.locations[field_name(name + end, level)] for end in COMPONENTS)
                deviations.append(circular_deviation(sine, cosine, turn))
            else:
                deviations.append(climate.scales[field_name(name, level)])
        return deviations

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        data, left_out = self._datasets[source], self._left_out.get(source)
        members = data.form.with_angles.outputs.members
        names, scales = (
            [field_name(data.series.labels[n], level) for n, level in members],
            self._deviations(source),
        )
        if not sums["count"].any():
            raise InputError(
                f"data.val_window or data.test_window holds no value of {', '.join(names)} to compare the "
                "forecasts with. Move the window."
            )
        keys = [key for key in sums if "/" not in key]
        scores: dict[str, float] = {}
        for region in ("", *(f"{name}/" for name in data.regions)):
            part = {key: sums[region + key] for key in keys if region + key in sums}
            finished = finish_scores(
                part, names, scales, data.form.describe_lead, self._model.num_ensemble, self._model.has_noise
            )
            scores |= {
                region + k: value for k, value in finished.items() if not (left_out and re.match(left_out, k))
            }
        weights = self._weights(source)
        means = {term: float(np.divide(*sums[f"/{term}"])) for term in weights if sums[f"/{term}"][1]}
        loss = sum(weights[term] * mean for term, mean in means.items())
        return scores | {"loss": loss} | {f"loss/{term}": mean for term, mean in means.items()}

    def metric_direction(self, metric: str) -> Literal["min", "max"] | None:
        """Returns `max` for correlations and skills, and `min` for errors. A bias or a spread has neither."""
        for part in metric.split("/"):
            if part.startswith("skill_vs_") or part.rpartition("_")[2] == "acc":
                return "max"
            if part.rpartition("_")[2] in ("rmse", "mae", "crps", "loss"):
                return "min"
        return None

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """Returns an `Example` for each sample. Of a grid, only the first sample brings its fields."""
        data, grid = self._datasets[batch.inputs.source], batch.inputs.form.grid
        members, target = _physical(model(batch.inputs), batch)
        found: dict[str, Tensor] = {}
        if grid.is_stations or data.val is None or batch.times[0] == data.val.times[0]:
            found["truth"], found["members"] = target[:, -1], members[:, -1, :SHOWN_MEMBERS]
            found["forecast"] = ensemble_mean(members[:, -1:], batch.turns)[:, 0]
        if (size := members.shape[2]) > 1:
            found["ranks"] = rank_shares(members, target, batch.area, list(range(size + 1)), batch.turns)
        if has_spectrum(grid):
            spectra = power_spectra(members, target, batch.baselines[1], batch.area, grid, batch.turns)
            found["power"], found["true_power"] = spectra
        arrays = {key: values.cpu().numpy() for key, values in found.items()}
        return [
            Example(time, **{key: a[i] for key, a in arrays.items()}) for i, time in enumerate(batch.times)
        ]

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        from runner.domains.weather.pictures import example_figures

        data = self._datasets[source]
        unobserved = self._climates[source].unobserved[data.form.outputs.places_in(data.series.variables)]
        is_hidden = to_angles(torch.from_numpy(np.where(unobserved, np.nan, 1)), data.form).isnan().numpy()
        return example_figures(data, examples, is_hidden | data.form.ring)

    def score_figures(self, scores: Mapping[str, float], source: str) -> "dict[str, Figure]":
        from runner.domains.weather.pictures import metric_figures

        return metric_figures(self._datasets[source], scores, self._model.num_ensemble)

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path:
        path = stem.with_name(f"{stem.name}.nc")
        write_forecasts(model, to_device, source, self._datasets[source], self._model, self.seed, steps, path)
        return path


def _stack(samples: Sequence[Sequence[np.ndarray]], places: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Stacks the fields `places` of each sample's states to (B, T, F, H, W).

    It takes one copy, which a loader worker makes in shared memory.
    """
    states = [torch.from_numpy(state) for sample in samples for state in sample]
    fields = default_collate([state[place].to(dtype) for state in states for place in places])
    return fields.unflatten(0, (len(samples), -1, len(places)))


def _physical(output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """Returns the members (B, steps, E, F, H, W) and the target, as users see them and in float64."""
    members, location, scale = output
    target = batch.target.double()
    # A member that meets the truth on a bound must still do so after rounding, or its rank would change.
    is_exact = members == ((batch.target - location) / scale)[:, :, None]
    members = torch.where(is_exact, target[:, :, None], members.double() * scale.double() + location.double())
    return to_angles(members, batch.inputs.form), to_angles(target, batch.inputs.form)
