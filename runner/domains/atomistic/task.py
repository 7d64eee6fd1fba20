"""Training and scoring a model of atoms."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.base.errors import InputError
from runner.contracts import Arrays, Draw, Forward, Measurement, Progress, Recipe, Statistics, Task
from runner.domains.atomistic.batch import Batch, Comparison, build_batch
from runner.domains.atomistic.data.frames import FrameReader, Sample
from runner.domains.atomistic.data.source import FrameSource
from runner.domains.atomistic.graph import build_graph
from runner.domains.atomistic.kalman import atomistic_measurements
from runner.domains.atomistic.lcurve import format_lcurve, monitor_name
from runner.domains.atomistic.losses.terms import Loss, Term
from runner.domains.atomistic.model.potential import Potential
from runner.domains.atomistic.predictions import format_prediction
from runner.domains.atomistic.setup import Setup

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TABLE_CHECK_STEPS = 100
TABLE_CHECK_ATOMS = 200
DERIVATIVE_OF_LABEL = {"force": "force", "force_mag": "force", "virial": "virial"}


class AtomisticTask(Task):
    num_examples = 64
    setup: Setup

    def __init__(
        self, loss: Loss, train: Mapping[str, FrameSource], val: Mapping[str, FrameSource], cache_mb: float
    ) -> None:
        self.loss, self.train, self.val, self.cache_mb = loss, train, val, cache_mb

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        train, val = list(self.train.values()), list(self.val.values())
        self.setup = setup = Setup(model, self.loss, train, val, statistics, self.cache_mb)
        scored = [term for term in setup.train.terms if term in setup.val.terms]
        self.objective = f"rmse_{(scored or setup.val.terms or setup.train.terms)[0].metric}"
        self.inspect_every_steps = TABLE_CHECK_STEPS if setup.options.tabulate else None
        return setup.recipe

    def initialise(self, model: nn.Module) -> None:
        assert isinstance(model, Potential)
        self.setup.initialise(model)

    def collate(self, samples: list[Sample], draw: Draw) -> Batch:
        split = self.setup.train if draw.training else self.setup.val
        frames = [
            self.loss.corrupt(split.reader.read(sample), key)
            for sample, key in zip(samples, draw.sample_keys, strict=True)
        ]
        return build_batch(frames, split.terms, self.setup.finder, draw.dtype)

    def counts(self, batch: Batch) -> dict[str, float]:
        return {
            name: len(batch.rows[term.name])
            for term in self.setup.train.terms
            for name in (term.name, monitor_name(term, self.loss.reports))
        }

    def loss_weights(self, progress: Progress) -> dict[str, float]:
        terms = self.setup.train.terms
        monitors = {monitor_name(term, self.loss.reports): 0.0 for term in terms}
        return {term.name: term.weight(progress.lr_ratio) for term in terms} | monitors

    def _compare(self, model: Forward, batch: Batch, terms: Sequence[Term], tabulate: bool) -> Comparison:
        derivatives = {
            DERIVATIVE_OF_LABEL[t.label.name] for t in terms if t.label.name in DERIVATIVE_OF_LABEL
        }
        for term in terms:
            if term.label.name == "hessian":
                derivatives.add("hessian" if len(batch.rows[term.name]) else "force")
        return Comparison(model(batch.graph, tuple(sorted(derivatives)), tabulate=tabulate), batch)

    def loss_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        comparison = self._compare(model, batch, self.setup.train.terms, tabulate=True)
        sums = {}
        for term in self.setup.train.terms:
            error = comparison.error(term)
            sums[term.name] = comparison.cost(term, error)
            sums[monitor_name(term, self.loss.reports)] = comparison.moment(term, error, self.loss.reports)
        return sums

    def score_sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        comparison = self._compare(model, batch, self.setup.val.terms, tabulate=False)
        baseline = comparison.baseline()
        sums = {}
        for term in self.setup.val.terms:
            error = comparison.error(term)
            parts = [
                error.new_tensor(len(batch.rows[term.name])),
                comparison.moment(term, error, "rmse"),
                comparison.moment(term, error, "mae"),
                baseline.moment(term, baseline.error(term), "rmse"),
                comparison.cost(term, error),
            ]
            sums[term.name] = torch.stack(parts)
        return sums

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        scores = {}
        for term in self.setup.val.terms:
            if count := sums[term.name][0]:
                squares, absolute, trivial, cost = (sums[term.name][1:] / count).tolist()
                scores[f"rmse_{term.metric}"] = squares**0.5
                scores[f"mae_{term.metric}"] = absolute
                scores[f"baseline/rmse_{term.metric}"] = trivial**0.5
                if any(term.weights):
                    scores[f"loss/{term.name}"] = cost
        return scores

    def _plotted(self) -> list[Term]:
        return [term for term in self.setup.val.terms if term.is_main]

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        comparison = self._compare(model, batch, self._plotted(), tabulate=False)
        examples: list[dict[str, np.ndarray]] = [{} for _ in batch.graph.sizes]
        for term in self._plotted():
            labels = term.error(batch.labels[term.label.name], comparison.known)
            both = torch.stack([labels, labels + comparison.error(term)], -1)
            for example, rows in zip(examples, comparison.by_frame(term, both), strict=True):
                example[term.name] = rows.flatten(0, 1).T.cpu().numpy()
        return examples

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        from runner.domains.atomistic.plots import parity_figure  # Matplotlib is slow to import.

        figure = parity_figure(examples, self._plotted()) if examples else None
        return {} if figure is None else {"parity": figure}

    def inspect(self, model: Forward, to_device: Callable[[Any], Any]) -> dict[str, float]:
        """Checks the embedding table on evenly spaced training frames, and refines it if need be."""
        frames = []
        for source in self.train.values():
            count = int(np.clip(TABLE_CHECK_ATOMS // source.sizes().mean(), 1, len(source)))
            samples = source.read(np.linspace(0, len(source) - 1, count).astype(int).tolist())
            frames += [self.setup.train.reader.read(sample) for sample in samples]
        graph = to_device(build_graph(frames, self.setup.finder, torch.float32))
        return {name: float(value) for name, value in model(graph, check_table=True).items()}

    def write_logs(self, records: Sequence[Mapping[str, Any]], folder: Path) -> None:
        text = format_lcurve(records, self.setup.train.terms, self.loss.reports)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lcurve.out").write_text(text, encoding="utf-8")

    def write_predictions(
        self, model: Forward, to_device: Callable[[Any], Any], source: str, stem: Path, steps: int
    ) -> Path:
        if steps != 1:
            raise InputError(
                "A model of atoms predicts no steps ahead. Run dynamics with its ASE calculator."
            )
        if source not in self.val:
            raise InputError("There are no frames to predict. Give data.val.")
        layout, path = self.setup.layout, stem.with_name(f"{stem.name}.extxyz")
        reader = FrameReader(layout.type_map, layout.inputs(), layout.has_output)
        with path.open("w", encoding="utf-8") as file, torch.no_grad():
            for index in range(len(self.val[source])):
                frame = reader.read(self.val[source].read([index])[0])
                outputs = model(to_device(build_graph([frame], self.setup.finder, torch.float64)))
                file.write(format_prediction(frame, outputs, layout))
        return path

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        terms = self.setup.train.terms
        comparison = self._compare(model, batch, terms, tabulate=True)
        by_term = [
            comparison.by_frame(t, t.standardise(-comparison.error(t), comparison.known)) for t in terms
        ]
        return [torch.cat([rows.flatten() for rows in parts]) for parts in zip(*by_term, strict=True)]

    def measurements(self, progress: Progress, num_groups: int, group_size: int) -> list[Measurement]:
        if self.setup.options.fitting.type not in ("ener", "denoise"):
            return super().measurements(progress, num_groups, group_size)
        return atomistic_measurements(self.setup.train.terms, progress.update_key, num_groups, group_size)
