"""Learning the map from an input field to its solution."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.recipes import arguments_of, options_class
from runner.contracts import (
    Arrays,
    Batch,
    Draw,
    Forward,
    InputError,
    OptionError,
    Progress,
    Recipe,
    Statistic,
    Statistics,
    Task,
    deviation,
    merge_moments,
    moments_of,
    sample_losses,
)
from runner.domains.pde.losses import MSE, RelativeL2
from runner.domains.pde.normalised import Normalised, accepted_arguments

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from runner.domains.pde.source import FieldData, Sample


def _measure(on_grid: bool, samples: list["Sample"]) -> Arrays:
    def pooled(fields: list[np.ndarray]) -> np.ndarray:
        return moments_of(np.concatenate([f.reshape(np.prod(f.shape[:-1]), f.shape[-1]) for f in fields]))

    moments = {"input": pooled([sample.x for sample in samples]), "output": pooled([s.y for s in samples])}
    return moments | ({"field": moments_of(np.stack([sample.y for sample in samples]))} if on_grid else {})


def _scale(moments: np.ndarray) -> np.ndarray:
    """A constant channel keeps its units: dividing by its rounding noise would blow that up."""
    spread = deviation(moments, ddof=1)
    return np.where(spread > 1e-12 * np.abs(moments[1]), spread, 1.0)


class FieldTask(Task):
    objective = "rel_l2"
    num_examples = 3
    weighs_tokens = True

    def __init__(self, loss: Any, datasets: Mapping[str, "FieldData"]) -> None:
        self._loss, self._datasets = loss, datasets
        self._form = next(iter(datasets.values())).train.form
        if isinstance(loss, RelativeL2) and loss.options.gradient_weight and not self._form.grid:
            raise OptionError(
                "loss.gradient_weight", loss.options.gradient_weight, "needs a grid, not a mesh."
            )

    def continue_from(self, model: Recipe, origin: Recipe, keep_architecture: bool) -> Recipe:
        if keep_architecture and "network" not in origin:
            raise InputError(f"init_from holds a {origin['_target_']}, which is no model of fields.")
        return super().continue_from(model, origin.get("network", origin), keep_architecture)

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        form, measure = self._form, partial(_measure, bool(self._form.grid))
        requests = [
            Statistic(name="fields", source=d.train, settings={}, measure=measure)
            for d in self._datasets.values()
        ]
        measured = dict(zip(self._datasets, statistics(requests), strict=True))
        self._moments = {
            key: reduce(merge_moments, (m[key] for m in measured.values())) for key in ("input", "output")
        }
        self._output_scale = _scale(self._moments["output"])
        self._measured = measured
        return {
            "_target_": "runner.domains.pde.Normalised",
            "network": self._with_sizes(model),
            "input_channels": form.input_channels,
            "output_channels": form.output_channels,
        }

    def _with_sizes(self, model: Recipe) -> Recipe:
        form = self._form
        sizes = {
            "functional_dim": form.input_channels,
            "out_dim": form.output_channels,
            "embedding_dim": form.coordinates,
            "grid_axes": len(form.grid),
            "time_input": form.has_time,
        }
        sizes = {key: size for key, size in sizes.items() if key in model}
        for key, size in sizes.items():
            if model[key] not in (None, size):
                raise OptionError(f"model.{key}", model[key], f"the data has {form}. Use null, or {size}.")
        if declared := options_class(model["_target_"]):
            try:
                declared.parse(arguments_of(model | sizes))
            except OptionError as error:
                raise error.within("model") from None
        return model | sizes

    def initialise(self, model: nn.Module) -> None:
        assert isinstance(model, Normalised)
        accepted = accepted_arguments(model.network)
        is_padded = any(np.ptp(s.sizes()) for data in self._datasets.values() for s in data.sources)
        for name, is_needed in (("time", self._form.has_time), ("mask", is_padded)):
            if is_needed and name not in accepted:
                raise InputError(
                    f"model: this data needs a forward() that takes '{name}', as Transolver's does."
                )
        for side, moments in self._moments.items():
            model.get_buffer(f"{side}_mean").copy_(torch.from_numpy(moments[1]))
            model.get_buffer(f"{side}_std").copy_(torch.from_numpy(_scale(moments)))

    def collate(self, samples: list["Sample"], draw: Draw) -> Batch:
        def joined(fields: list[Any]) -> Tensor:
            tensors = [torch.as_tensor(field, dtype=draw.dtype) for field in fields]
            return nn.utils.rnn.pad_sequence(tensors, batch_first=True) if lengths else torch.stack(tensors)

        for sample in samples if draw.training and isinstance(self._loss, RelativeL2) else ():
            if not sample.y.any():
                raise InputError(f"{sample.origin}: a zero solution has no relative error. Use loss=mse.")
        lengths = [len(sample.y) for sample in samples]
        lengths = lengths if min(lengths) < max(lengths) else []
        inputs: dict[str, Any] = {"x": joined([sample.x for sample in samples])}
        if not self._form.grid:
            inputs["pos"] = joined([sample.pos for sample in samples])
        if self._form.has_time:
            inputs["time"] = torch.tensor([sample.time for sample in samples], dtype=draw.dtype)
        if lengths:
            inputs["mask"] = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        batch = {"inputs": inputs, "y": joined([sample.y for sample in samples]), "lengths": lengths}
        batch["scale"] = torch.as_tensor(self._output_scale, dtype=draw.dtype)
        batch["weights"] = torch.tensor(draw.sample_weights or [1] * len(samples), dtype=draw.dtype)
        if draw.training:
            inputs["noise"] = list(draw.sample_keys)
        else:
            moments = self._measured[draw.source]
            same_grid = "field" in moments and moments["field"][1].shape == samples[0].y.shape
            batch["baseline"] = torch.from_numpy(moments["field" if same_grid else "output"][1])
        return batch

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"field": float(batch["weights"].sum())}

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        return {"field": 1.0}

    def inputs(self, batch: Batch) -> Any:
        return batch["inputs"]

    def loss_from(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        prediction, target = _checked(output, batch), batch["y"]
        if isinstance(self._loss, MSE):
            prediction, target = prediction / batch["scale"], target / batch["scale"]
        if batch["lengths"]:
            pairs = zip(_unpadded(prediction, batch), _unpadded(target, batch), strict=True)
            losses = torch.cat([sample_losses(self._loss, ours[None], true[None], 1) for ours, true in pairs])
        else:
            losses = sample_losses(self._loss, prediction, target, len(target))
        return {"field": losses @ batch["weights"]}

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        target = batch["y"].double()
        real = (
            batch["inputs"]["mask"][..., None].expand_as(target)
            if batch["lengths"]
            else torch.ones_like(target)
        )
        norms = target.flatten(1).norm(dim=1)
        sums = {"samples": (norms > 0).sum(), "values": real.sum()}
        for prefix, prediction in (("", _predict(model, batch)), ("baseline/", batch["baseline"])):
            squares = ((prediction - target) * real).square().flatten(1).sum(1)
            sums[f"{prefix}rel_l2"] = torch.where(norms > 0, squares.sqrt() / norms, 0).sum()
            sums[f"{prefix}rmse"] = squares.sum()
        return sums

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        """The baseline is the mean training field; on a mesh or another grid, each channel's mean."""
        scores = {}
        for prefix in ("", "baseline/"):
            scores[f"{prefix}rel_l2"] = float(sums[f"{prefix}rel_l2"] / sums["samples"])
            scores[f"{prefix}rmse"] = float(np.sqrt(sums[f"{prefix}rmse"] / sums["values"]))
        return scores

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        return [r.flatten() for r in _unpadded((batch["y"] - _predict(model, batch)) / batch["scale"], batch)]

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        fields = [batch["y"], _predict(model, batch), batch["inputs"].get("pos")]
        count = len(batch["y"])
        columns = [
            [None] * count if f is None else [t.cpu().numpy() for t in _unpadded(f, batch)] for f in fields
        ]
        return list(zip(*columns, strict=True))

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        from runner.domains.pde.plots import comparison

        return {"fields": comparison(examples)}

    def write_predictions(
        self, model: Forward, to_device: Callable[[Batch], Batch], source: str, stem: Path, steps: int
    ) -> Path:
        """HDF5 with `x`, `y` and `prediction`, (samples, *points, channels); meshes add `pos` and `mask`."""
        import h5py

        if steps != 1:
            raise OptionError("steps", steps, "a field model does not roll out. Leave it at 1.")
        samples, path = self._datasets[source].val, stem.with_suffix(".h5")
        points = samples.form.grid or (int(samples.sizes().max()),)
        draw = Draw(
            source=source, training=False, dtype=torch.get_default_dtype(), update_key=0, sample_keys=[0]
        )
        # On a full disk, HDF5's own driver crashes the process.
        with path.open("w+b") as raw, h5py.File(raw, "w") as file:
            for index in range(len(samples)):
                (sample,) = samples.read([index])
                prediction = _predict(model, to_device(self.collate([sample], draw)))[0].cpu().numpy()
                arrays = {"x": sample.x, "y": sample.y, "prediction": prediction}
                if sample.pos is not None:
                    arrays |= {"pos": sample.pos, "mask": np.ones(len(sample.pos), bool)}
                for name, array in arrays.items():
                    shape = (len(samples), *points, *array.shape[len(points) :])
                    file.require_dataset(name, shape, array.dtype)[index, : len(array)] = array
        return path


def _predict(model: Forward, batch: Batch) -> Tensor:
    return _checked(model(**batch["inputs"]), batch)


def _checked(prediction: Tensor, batch: Batch) -> Tensor:
    if prediction.shape != batch["y"].shape:
        raise InputError(
            f"model: its output is {tuple(prediction.shape)}, the solution {tuple(batch['y'].shape)}."
        )
    return prediction


def _unpadded(fields: Tensor, batch: Batch) -> list[Tensor]:
    return [
        field[:length] for field, length in zip(fields, batch["lengths"] or [None] * len(fields), strict=True)
    ]
