"""The task of learning one step of a trajectory, and rolling it out."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from runner.contracts import Arrays, Batch, Forward, InputError, OptionError, Recipe, Statistic, derive_key
from runner.domains.pde.description import FieldDescription
from runner.domains.pde.gaps import Gaps
from runner.domains.pde.options import SteppingOptions
from runner.domains.pde.setup import channel_moments
from runner.domains.pde.source import FieldSource, Sample
from runner.domains.pde.task import FieldTask, mean_loss, with_checked_shape

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_MEASURED_WINDOWS = 4096


class TrajectoryTask(FieldTask):
    """Trains a model that predicts the next frame from the last ones, and scores its roll-outs."""

    num_examples = 8
    usual_steps = 0
    """With 0, `predict` rolls out to the end of each trajectory by default."""

    def __init__(
        self, loss: Any, datasets: Mapping[str, FieldDescription], stepping: SteppingOptions
    ) -> None:
        super().__init__(loss, datasets)
        self.objective = f"rollout/{self.objective}"
        self._stepping, self._history = stepping, stepping.history

    def _wrapper_arguments(self, model: Recipe) -> dict[str, Any]:
        stepping = self._stepping
        if self._pretrained and self._pretrained.get("predict_change", False) != stepping.predict_change:
            problem = (
                f"the weights of init_from were trained with {str(not stepping.predict_change).lower()}."
            )
            raise OptionError("data.predict_change", stepping.predict_change, problem)
        keys = ("history", "predict_change", "time_subsample")
        return super()._wrapper_arguments(model) | {key: getattr(stepping, key) for key in keys}

    def _statistic(self, source: FieldSource) -> Statistic:
        count = min(len(source), MOST_MEASURED_WINDOWS)
        ids = np.sort(np.random.default_rng(derive_key("windows")).choice(len(source), count, replace=False))
        plain = super()._statistic(source)
        settings = {"history": self._history, **plain.settings}
        return replace(plain, name="trajectories", settings=settings, ids=ids.tolist())

    def _measure_channels(self, samples: list[Sample]) -> Arrays:
        """Measures the frames together, so that a value means the same in each frame of the history."""
        history = self._history
        frames = channel_moments([sample.y[: history + 1] for sample in samples])
        change = channel_moments([sample.y[history] - sample.y[history - 1] for sample in samples])
        inputs = [np.tile(frames, history), channel_moments([sample.x for sample in samples])]
        if forcing := [sample.forcing[: history + 1] for sample in samples if sample.forcing is not None]:
            inputs.append(np.tile(channel_moments(forcing), history + 1))
        return {"input": np.hstack(inputs), "output": frames, "change": change}

    def _gaps(self, sample: Sample) -> Gaps:
        given = [sample.y[: self._history], sample.x, () if sample.forcing is None else sample.forcing]
        last, wanted = np.isnan(sample.y[self._history - 1]), np.isnan(sample.y[self._history :])
        return Gaps(any(np.isnan(each).any() for each in given), wanted.any(), (last != wanted).any())

    def _input_and_target(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        if len(sample.y) < self._history:
            raise InputError(
                f"{sample.origin}: the model starts from {self._history} frames, and the solution has values "
                f"in {len(sample.y)}. Add the frames before them."
            )
        forcing = []
        if sample.forcing is not None:
            self._refuse_missing_forcing(sample, 1)
            forcing = list(sample.forcing[: self._history + 1])
        given = np.concatenate([*sample.y[: self._history], sample.x, *forcing], -1)
        return given, _frames_after_points(sample.y[self._history :])

    def _refuse_missing_forcing(self, sample: Sample, steps: int) -> None:
        if sample.forcing is not None and (most := len(sample.forcing) - self._history) < steps:
            names = ", ".join(self._form.forcing_names)
            raise InputError(
                f"{sample.origin}: the model needs {names} at each step, and the file has that for {most} "
                f"steps, not {steps}. Extend those arrays, or predict fewer steps."
            )

    def _fields(self, samples: list[Sample], joined: Callable[[Any], Tensor]) -> Batch:
        """Adds `forcing`, the inputs of all steps but the first, shaped (B, steps - 1, *points, channels)."""
        batch = super()._fields(samples, joined)
        if later := [s.forcing[self._history + 1 :] for s in samples if s.forcing is not None]:
            batch["forcing"] = joined(list(map(_frames_after_points, later))).movedim(-2, 1).contiguous()
        return batch

    def _times(self, sample: Sample) -> np.ndarray:
        return sample.ticks["t"][self._history :]

    def _steps(self, model: Forward, batch: Batch, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the input and the prediction of each step of a roll-out."""
        inputs, width = dict(batch["inputs"]), batch["y"].shape[-1]
        ends = [self._history * width, self._history * width + self._form.input_channels]
        for step in range(count):
            given = inputs["x"]
            frame = with_checked_shape(model(**inputs), batch)
            yield given, frame
            if step + 1 == count:
                return
            past, constant, forcing = given.tensor_split(ends, -1)
            parts = [past[..., width:], frame.to(given.dtype), constant]
            if "forcing" in batch:
                parts += [forcing[..., self._form.forcing_channels :], batch["forcing"][:, step]]
            inputs["x"] = torch.cat(parts, -1)
            if inputs.pop("missing", None) is not None and step + 1 < batch["y"].shape[1]:
                inputs["missing"] = ~batch["known"][:, step + 1]

    def _loss_and_prediction(self, model: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        steps = list(self._steps(model, batch, batch["y"].shape[1]))
        losses = [self._loss(frame, given, batch, number) for number, (given, frame) in enumerate(steps)]
        return torch.stack(losses).mean(), torch.stack([frame for _, frame in steps], 1)

    def loss_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        return {"field": self._loss_and_prediction(model, batch)[0]}

    def _predict(self, model: Forward, batch: Batch, count: int | None = None) -> Tensor:
        return torch.stack(
            [frame for _, frame in self._steps(model, batch, count or batch["y"].shape[1] or 1)], 1
        )

    def _baseline(self, batch: Batch) -> Tensor:
        """Returns persistence: the last frame that the model is given, with the means in its gaps."""
        width = batch["y"].shape[-1]
        last = batch["inputs"]["x"].narrow(-1, (self._history - 1) * width, width)[:, None]
        return torch.where(last.isnan(), batch["mean"], last) if "known" in batch else last

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        rollout, persistence = (self._scores_of(sums, side, source) for side in ("model/", "baseline/"))
        scores: dict[str, float] = {}
        for ours, baseline in zip(rollout, persistence, strict=True):
            for key in ours:
                scores |= {f"rollout/{key}": ours[key], f"persistence/{key}": baseline[key]}
        return scores | mean_loss(sums)

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """Adds to each example the last frame that the model was given."""
        starts = self._baseline(batch)[:, 0].cpu().numpy()
        return [
            (*example, start[: example[0].shape[1]])
            for example, start in zip(super().examples(model, batch), starts, strict=True)
        ]

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        from runner.domains.pde.plots import comparison, error_by_step, space_and_time

        shown, names = [example[:3] for example in examples[:3]], self._form.output_names
        return {
            "fields": comparison(shown, names),
            "space_time": space_and_time(shown, names),
            "error_by_step": error_by_step(examples, names),
        }

    def _arrays(self, model: Forward, batch: Batch, sample: Sample, steps: int) -> dict[str, np.ndarray]:
        (given, truth), times = np.split(sample.y, [self._history]), sample.ticks["t"]
        if not (steps := steps or len(times) - self._history):
            raise OptionError(
                "steps",
                None,
                "these trajectories end with the frames that the model starts from. Give the number of "
                "steps to predict, as in steps=10.",
            )
        self._refuse_missing_forcing(sample, steps)
        if self._mask_rule == "solution" and steps > len(truth):
            problem = (
                f"the missing cells change in time, and {sample.origin} marks them for only {len(truth)} "
                "steps. Predict fewer steps."
            )
            raise OptionError("steps", steps, problem)
        step = np.diff(times).mean() if len(times) > 1 else self._time_step or self._stepping.time_subsample
        later = times[-1] + step * np.arange(1, self._history + steps - len(times) + 1)
        arrays = {
            "given": given,
            "prediction": self._predict(model, batch, steps)[0].cpu().numpy(),
            "time": np.r_[times, later][self._history : self._history + steps],
        }
        return arrays | {
            name: values for name, values in (("x", sample.x), ("y", truth[:steps])) if values.size
        }


def _frames_after_points(frames: np.ndarray) -> np.ndarray:
    """Does what `np.moveaxis(frames, 0, -2)` does, in a quarter of its time."""
    return frames.transpose(*range(1, frames.ndim - 1), 0, -1)
