"""Trains one forecast model on any number of weather sources."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
    derive_key,
)
from runner.domains.weather.clock import model_hours
from runner.domains.weather.data.masking import draw_mask
from runner.domains.weather.forecasts import write_forecasts
from runner.domains.weather.form import field_name
from runner.domains.weather.model.inputs import Inputs
from runner.domains.weather.model.vocabulary import patch_size_on
from runner.domains.weather.scores import OBJECTIVE, finish_scores, sum_scores
from runner.domains.weather.setup import ForecastSetup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from runner.domains.weather.datasets import WeatherData

STATION_EXAMPLES = 120


class ForecastBatch(NamedTuple):
    inputs: Inputs
    target: Tensor
    """(B, steps, F, H, W) in physical units, NaN where missing."""
    num_labels: np.ndarray
    """(B, steps, F): its values that are not missing."""
    area: Tensor
    """Broadcasts to (H, W)."""
    times: np.ndarray
    """(B,) seconds of the latest input."""
    baselines: tuple[Tensor, ...]
    """In validation: persistence and climatology, which broadcast to the target."""
    regions: dict[str, Tensor]
    """In validation: (H, W) masks."""


class ForecastTask(ForecastSetup):
    objective = OBJECTIVE
    num_examples = 1

    def __init__(self, loss: Any, datasets: Mapping[str, "WeatherData"]) -> None:
        super().__init__(loss, datasets)
        if any(data.form.grid.is_stations for data in datasets.values()):
            self.num_examples = STATION_EXAMPLES

    def collate(self, samples: list[Any], draw: Draw) -> Batch:
        data = self._datasets[draw.source]
        form, series = data.form, data.series
        if len(samples[0].times) == form.history:
            raise OptionError(
                "data.val_window", None, "give days to score, which the files hold from the first on."
            )
        growth, outputs = data.options.rollout_growth, form.outputs.places_in(series.variables)
        end = form.history + 1 + draw.step // growth if growth and draw.training else None
        times = np.stack([sample.times[:end] for sample in samples])
        before, after = (
            [s.parts[span] for s in samples] for span in (np.s_[: form.history], np.s_[form.history : end])
        )
        history = _stack(before, form.inputs.places_in(series.variables), draw.dtype)
        target, forcing = _stack(after, outputs, draw.dtype), None
        if form.forcings.fields and len(after[0]) > 1:
            forcing = _stack(
                [own[:-1] for own in after], form.forcings.places_in(series.variables), draw.dtype
            )
        masking = data.options.masking
        if draw.training and (masking.spatial or masking.vertical or masking.variable):
            patch_size = patch_size_on(form.grid, self._model)
            for fields, key in zip(history.numpy(), draw.sample_keys, strict=True):
                fields[
                    :,
                    draw_mask(derive_key(key, "mask"), masking, form.inputs, form.grid.shape, patch_size),
                ] = np.nan
        hours = torch.from_numpy(model_hours(times, series.calendar))
        baselines = () if draw.training else self._baselines(draw.source, np.array(before), times, outputs)
        static = torch.from_numpy(series.static()).to(draw.dtype)
        return ForecastBatch(
            Inputs(draw.source, form, history, static, hours, self._rows(draw), forcing),
            target,
            np.count_nonzero(~np.isnan(target.numpy()), (3, 4)),
            torch.from_numpy(data.area),
            times[:, form.history - 1],
            tuple(map(torch.from_numpy, baselines)),
            {} if draw.training else {name: torch.from_numpy(mask) for name, mask in data.regions.items()},
        )

    def _rows(self, draw: Draw) -> Tensor:
        size = self._model.num_ensemble
        if not draw.training or size == 1:
            return torch.arange(size)
        generator = np.random.default_rng(derive_key(draw.update_key, "members"))
        return torch.from_numpy(np.sort(generator.choice(self._model.ensemble_rows, size, replace=False)))

    def _baselines(
        self, source: str, history: np.ndarray, times: np.ndarray, places: list[int]
    ) -> tuple[np.ndarray, ...]:
        """Persistence is each cell's latest input, or else its climatology, so it covers all cells."""
        data, later = self._datasets[source], times[:, history.shape[1] :]
        climatology = (
            self._climates[source]
            .at(torch.from_numpy(model_hours(later, data.series.calendar)))
            .take(places, 2)
        )
        if data.climatology_file:
            climatology = np.where(np.isnan(given := data.climatology_file.at(later)), climatology, given)
        persistence = climatology
        for state in history.take(places, 2).swapaxes(0, 1):
            persistence = np.where(np.isnan(state[:, None]), persistence, state[:, None])
        return persistence, climatology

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
        members, location, scale = model(batch.inputs)
        errors = (batch.target - location) / scale - members.mean(2)
        # A boolean index would wait for the device, to learn how many there are.
        counts = batch.num_labels.sum((1, 2)).tolist()
        places = torch.nonzero_static(~batch.target.isnan().flatten(), size=sum(counts))[:, 0]
        return list(errors.flatten().index_select(0, places).split(counts))

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """Keys are `<region>/<score>`, and `/<term>` for the sum and the count of each loss term."""
        output, counts = model(batch.inputs), self.counts(batch)
        sums = {
            f"/{term}": torch.stack(
                [total.double(), torch.full_like(total, counts[term], dtype=torch.float64)]
            )
            for term, total in self.loss_from(output, batch).items()
        }
        members = _physical(output)
        target = batch.target.double()
        persistence, climatology = batch.baselines
        for region, area in {
            "": batch.area,
            **{f"{n}/": batch.area * m for n, m in batch.regions.items()},
        }.items():
            sums |= {
                region + k: v for k, v in sum_scores(members, target, persistence, climatology, area).items()
            }
        return sums

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        data = self._datasets[source]
        outputs, scores = data.form.outputs, dict[str, float]()
        names = [field_name(data.series.labels[name], level) for name, level in outputs.members]
        scales = [self._climates[source].scales[field] for field in outputs.fields]
        if not sums["count"].any():
            raise InputError(
                f"data.val_window or test_window holds no value of {', '.join(names)} to score. Move it."
            )
        keys = [key for key in sums if "/" not in key]
        for region in ("", *(f"{name}/" for name in data.regions)):
            own = {key: sums[region + key] for key in keys}
            finished = finish_scores(own, names, scales, data.form.describe_lead, self._model.num_ensemble)
            scores |= {
                region + key: value
                for key, value in finished.items()
                if not (self._lacks_climatology and re.match(r"\w*(acc|climatology)", key))
            }
        weights = self._weights(source)
        means = {term: float(np.divide(*sums[f"/{term}"])) for term in weights if sums[f"/{term}"][1]}
        loss = sum(weights[term] * mean for term, mean in means.items())
        return scores | {"loss": loss} | {f"loss/{term}": mean for term, mean in means.items()}

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """The start, the truth and the forecast of the last step. Of a grid, only the first sample's."""
        data = self._datasets[batch.inputs.source]
        if not data.form.grid.is_stations and data.val is not None and batch.times[0] != data.val.times[0]:
            return []
        forecasts = _physical(model(batch.inputs))[:, -1].mean(1).cpu().numpy()
        return list(zip(batch.times, batch.target[:, -1].cpu().numpy(), forecasts, strict=True))

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        from runner.domains.weather.pictures import of_examples

        data = self._datasets[source]
        places = data.form.outputs.places_in(data.series.variables)
        return of_examples(data, examples, self._climates[source].unobserved[places])

    def score_figures(self, scores: Mapping[str, float], source: str) -> "dict[str, Figure]":
        from runner.domains.weather.pictures import of_scores

        return of_scores(self._datasets[source], scores, self._model.num_ensemble)

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path:
        path = stem.with_name(f"{stem.name}.nc")
        write_forecasts(
            model, to_device, source, self._datasets[source], self._model.num_ensemble, steps, path
        )
        return path


def _stack(samples: Sequence[Sequence[np.ndarray]], places: Sequence[int], dtype: torch.dtype) -> Tensor:
    """(B, T, F, H, W) from each sample's states, in one copy, which a worker makes in shared memory."""
    states = [torch.from_numpy(state) for sample in samples for state in sample]
    fields = default_collate([state[place].to(dtype) for state in states for place in places])
    return fields.unflatten(0, (len(samples), -1, len(places)))


def _physical(output: Any) -> Tensor:
    """(B, steps, E, F, H, W) in float64."""
    members, location, scale = output
    return members.double() * scale.double() + location.double()
