"""The task of learning one step of a trajectory, and rolling it out."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from runner.contracts import Arrays, Batch, Forward, OptionError, Recipe, Statistic, derive_key
from runner.domains.pde.description import FieldDescription
from runner.domains.pde.options import SteppingOptions
from runner.domains.pde.scores import scores_of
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
    """Zero makes `predict` go to the end of each trajectory."""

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
        settings = {"history": self._history}
        return Statistic(
            name="trajectories", source=source, settings=settings, measure=self._measure, ids=ids.tolist()
        )

    def _measure(self, samples: list[Sample]) -> Arrays:
        """Measures the frames together, so that a value means the same in each frame of the history."""
        frames = channel_moments([sample.y[: self._history + 1] for sample in samples])
        change = channel_moments(
            [sample.y[self._history] - sample.y[self._history - 1] for sample in samples]
        )
        inputs = np.hstack(
            [np.tile(frames, self._history), channel_moments([sample.x for sample in samples])]
        )
        return {"input": inputs, "output": frames, "change": change}

    def _input_and_target(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        later = sample.y[self._history :]
        wanted = later.transpose(*range(1, later.ndim - 1), 0, -1)
        return np.concatenate([*sample.y[: self._history], sample.x], -1), wanted

    def _times(self, sample: Sample) -> np.ndarray:
        return sample.ticks["t"][self._history :]

    def _steps(self, model: Forward, batch: Batch, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the input and the prediction of each step of a roll-out."""
        inputs, width = dict(batch["inputs"]), batch["y"].shape[-1]
        for _ in range(count):
            given = inputs["x"]
            frame = with_checked_shape(model(**inputs), batch)
            yield given, frame
            past, constant = given.tensor_split([self._history * width], -1)
            inputs["x"] = torch.cat([past[..., width:], frame.to(given.dtype), constant], -1)

    def _loss_and_prediction(self, model: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        steps = list(self._steps(model, batch, batch["y"].shape[1]))
        losses = [
            self._frame_loss(frame, given, batch, number) for number, (given, frame) in enumerate(steps)
        ]
        return torch.stack(losses).mean(), torch.stack([frame for _, frame in steps], 1)

    def loss_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        return {"field": self._loss_and_prediction(model, batch)[0]}

    def _predict(self, model: Forward, batch: Batch, count: int | None = None) -> Tensor:
        return torch.stack(
            [frame for _, frame in self._steps(model, batch, count or batch["y"].shape[1] or 1)], 1
        )

    def _baseline(self, batch: Batch) -> Tensor:
        """Returns persistence: the last frame that the model is given."""
        width = batch["y"].shape[-1]
        return batch["inputs"]["x"].narrow(-1, (self._history - 1) * width, width)[:, None]

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        rollout, persistence = (scores_of(sums, side, self._names) for side in ("model/", "baseline/"))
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

        shown = [example[:3] for example in examples[:3]]
        return {
            "fields": comparison(shown, self._names),
            "space_time": space_and_time(shown, self._names),
            "error_by_step": error_by_step(examples, self._names),
        }

    def _arrays(self, model: Forward, batch: Batch, sample: Sample, steps: int) -> dict[str, np.ndarray]:
        given, truth = np.split(sample.y, [self._history])
        if not (steps := steps or len(truth)):
            raise OptionError(
                "steps", None, "these trajectories end with the given frames. Say how far to go."
            )
        arrays = {"given": given, "prediction": self._predict(model, batch, steps)[0].cpu().numpy()}
        return arrays | {
            name: values for name, values in (("x", sample.x), ("y", truth[:steps])) if values.size
        }
