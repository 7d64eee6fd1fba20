"""The task that trains and evaluates a model of atoms."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from runner.contracts import (
    Arrays,
    Draw,
    Forward,
    InputError,
    Measurement,
    Member,
    Progress,
    Recipe,
    Review,
    Statistics,
    Task,
)
from runner.domains.atomistic.convert.checkpoint import read_checkpoint
from runner.domains.atomistic.data import FrameSource, Sample
from runner.domains.atomistic.graph import Tensors, build_graph
from runner.domains.atomistic.model import AtomicModel, Pretrained, parse_options
from runner.domains.atomistic.model.atomic import graph_and_pairs
from runner.domains.atomistic.model.family import read_published
from runner.domains.atomistic.model.inheritance import changes_of_head
from runner.domains.atomistic.training.batch import Batch, Comparison, build_batch
from runner.domains.atomistic.training.bias import change_bias, evaluating, set_bias, take_own_bias
from runner.domains.atomistic.training.kalman import group_measurements, whole_measurements
from runner.domains.atomistic.training.lcurve import LearningCurve, monitor_name
from runner.domains.atomistic.training.least_squares import refit_bias
from runner.domains.atomistic.training.limits import inherited_limits, without_limits
from runner.domains.atomistic.training.losses.energy import ENERGY
from runner.domains.atomistic.training.losses.terms import Loss, Term
from runner.domains.atomistic.training.metrics import Scorer
from runner.domains.atomistic.training.multitask import MultiTaskSetup
from runner.domains.atomistic.training.predictions import format_prediction
from runner.domains.atomistic.training.review import review_potential
from runner.domains.atomistic.training.setup import (
    CHECK_EVERY_STEPS,
    Setup,
    TaskSpec,
    TrainedSetup,
    family_for,
)
from runner.domains.atomistic.training.sizing import DataContents

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

MOST_PLOTTED_FRAMES = 20_000
HEADS_WITHOUT_BIAS = ("dipole", "denoise")
HEADS_WITH_FORCES = ("ener", "denoise")
"""The Kalman filter measures these heads on atoms: their forces, or the moves that undo noise."""
DERIVATIVE_OF_LABEL = {"force": "force", "force_mag": "force", "virial": "virial", "hessian": "force"}


class AtomisticTask(Task):
    """Connects the engine with a model of atoms. `train` and `val` hold their sources by name."""

    setup: Setup
    scorer: Scorer

    def __init__(
        self,
        loss: Loss,
        train: Mapping[str, FrameSource],
        val: Mapping[str, FrameSource],
        cache_mb: float,
        test: Sequence[FrameSource] = (),
    ) -> None:
        self.loss, self.val = loss, val
        self.spec = TaskSpec(
            loss=loss, train=list(train.values()), scored=[*val.values(), *test], cache_mb=cache_mb
        )
        arrays = set(DataContents(self.spec.train).array_names)
        self.has_output_bias = not set(loss.heads) & set(HEADS_WITHOUT_BIAS) or (
            "polar" in loss.heads and bool(arrays & {"polarizability", "atom_polarizability"})
        )
        self.num_examples = min(max(map(len, val.values()), default=0), MOST_PLOTTED_FRAMES)
        self._curves: dict[Path, LearningCurve] = {}
        self._multi_task: MultiTaskSetup | None = None
        self._name = ""
        self._committee: Sequence[nn.Module] = ()
        self._scores_unseen_types = False
        self._new_types: np.ndarray | None = None
        """The (types,) mask of those in the data that the pretrained head was not trained on."""

    def read_foreign(self, content: Any) -> tuple[Recipe, Tensors] | None:
        found = read_checkpoint(content)
        self.spec.starts_from_deepmd = found is not None
        found = found or read_published(content)
        self.spec.starts_from_state_dict = found is None
        return found

    def continue_from(self, model: Recipe, origin: Recipe, keep_architecture: bool) -> Recipe:
        """Only notes the pretrained model. `prepare` applies it, once the type map of all tasks is known."""
        self.spec.pretrained = Pretrained(origin, keep_architecture, self.loss.heads)
        return model

    def join(self, name: str, members: Mapping[str, Member], shared: Sequence[str]) -> None:
        tasks = {key: each.task for key, each in members.items() if isinstance(each.task, AtomisticTask)}
        self._name = name
        if self._multi_task is None:
            multi_task = MultiTaskSetup({key: task.spec for key, task in tasks.items()}, members, shared)
            for task in tasks.values():
                task._multi_task = multi_task

    def prepare(self, model: Recipe, statistics: Statistics) -> Recipe:
        multi_task = self._multi_task or MultiTaskSetup({"": self.spec}, {"": Member(self, model, 1)}, ())
        self.setup = setup = multi_task.setup(self._name, statistics)
        scored = [term for term in setup.train.terms if term in setup.val.terms]
        self.objective = f"rmse_{(scored or setup.val.terms or setup.train.terms)[0].metric}"
        self.inspect_every_steps = CHECK_EVERY_STEPS if setup.sized.check else None
        self.scorer = Scorer(setup)
        return setup.recipe

    def adopt(self, model: Any, statistics: Statistics | None) -> None:
        if not isinstance(model, AtomicModel):
            raise InputError(f"{type(model).__name__} is not a model for atoms. Choose other data.")
        self.setup = TrainedSetup(self.spec, model.rules, statistics)
        self.scorer = Scorer(self.setup)

    def consult(self, others: Sequence[nn.Module]) -> None:
        is_potential = all(getattr(model, "predicts_energy", False) for model in others)
        if self.setup.options.fitting.type != "ener" or not is_potential:
            raise InputError("All members of a committee must be interatomic potentials, with the ener head.")
        self._committee = others

    def initialise(self, model: nn.Module) -> None:
        self.setup.initialise(model)

    def pin_sizes(self, model: Recipe, saved: Recipe) -> Recipe:
        self.spec.saved = saved
        keys = family_for(model).sizes_from_data
        return model | {key: saved[key] for key in keys if key in saved and key in model}

    def adapt_weights(self, weights: Tensors, origin: Recipe, model: Any) -> Tensors:
        """Lets the family move the weights to the new type map, and gives added types their first bias."""
        setup = self.setup
        limits = inherited_limits(setup.rules, setup.survey, weights, origin)
        weights = setup.adapt_weights(without_limits(weights), model) | limits
        if "fitting.observed" in weights:
            is_added = ~np.isin(model.type_map, origin["type_map"])
            self._new_types = setup.observed() & (is_added | (weights["fitting.observed"] == 0).numpy())
            weights["fitting.observed"] |= torch.from_numpy(setup.observed())
            # Beside the saved biases, an added type's must explain what they leave of the labels.
            is_free = is_added & ~np.isin(model.type_map, list(model.options.pinned_bias))
            bias = weights["fitting.bias"].numpy()
            pinned = origin.get("preset_out_bias", {}) | (origin.get("vacuum_energies") or {})
            for name, values in model.options.pinned_bias.items():
                if values != pinned.get(name):
                    bias[model.rules.type_index("preset_out_bias", name)] = values
            weights["fitting.bias"] = torch.from_numpy(refit_bias(setup.survey, setup.rules, bias, is_free))
        return weights

    def changed_options(self, origin: Recipe, loaded: Collection[str]) -> Mapping[str, tuple[Any, Any]]:
        family = self.setup.family
        if not (family.has_all_heads and any(name.startswith("fitting.nets.") for name in loaded)):
            return {}
        return changes_of_head(family.neighbours(parse_options(origin)), self.setup.rules)

    def start_bias(self, model: Any, mode: str, fresh: Collection[str] | None) -> None:
        """Starts from the model's own energies if it brings any, and then applies `init.bias`."""
        if not take_own_bias(model, self.setup, fresh):
            super().start_bias(model, mode, fresh)
        elif mode != "keep":
            with evaluating(model):
                self.fit_bias(model, mode)

    def fit_bias(self, model: Any, mode: str, fresh: Collection[str] = ()) -> None:
        """Sets or changes the output bias. `auto` sets it for a fresh fitting net, and else changes it."""
        fitting = model.options.fitting
        if fitting.type in HEADS_WITHOUT_BIAS or not fitting.shift_diag or not self.setup.has_bias_labels:
            if mode != "auto":
                log.warning("No output bias is fitted: this head has none, or the data has no label for it.")
        elif mode == "set" or (mode == "auto" and any(name.startswith("fitting.nets.") for name in fresh)):
            set_bias(model, self.setup)
        elif mode == "auto" and self._new_types is not None and "fitting.bias" not in fresh:
            change_bias(model, self.setup, self._new_types)
        else:
            change_bias(model, self.setup)

    def check_at_start(self, model: Forward, to_device: Callable[[Any], Any]) -> None:
        """Refuses held-out frames with a type that the model will not have been trained on."""
        # A run of format 1, which has no training range, may have begun with such frames and must finish.
        self._scores_unseen_types = self.spec.is_trained and not self.setup.options.training_range
        if not self._scores_unseen_types:
            self.setup.refuse_unseen_types(model, to_device)

    def review(self, load_model: Callable[[], Any]) -> Review | None:
        options = self.setup.options
        if options.fitting.type != "ener" or not options.training_range:
            return None
        return review_potential(load_model(), self.setup, self._name)

    def collate(self, samples: list[Sample], draw: Draw) -> Batch:
        split = self.setup.train if draw.training else self.setup.val
        frames = [
            self.loss.corrupt(split.reader.read(sample), key)
            for sample, key in zip(samples, draw.sample_keys, strict=True)
        ]
        padding = self.setup.sized.padding if draw.few_shapes else None
        graph = build_graph(frames, self.setup.finder, draw.dtype, padding, draw.training)
        batch = build_batch(frames, split.terms, self.setup.rules, graph)
        return batch if draw.training else batch._replace(labels=batch.labels | self.scorer.groups(samples))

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

    def inputs(self, batch: Batch) -> Any:
        return batch.graph, _derivatives(batch, self.setup.train.terms)

    def loss_from(self, output: Tensors, batch: Batch) -> Tensors:
        comparison = Comparison(output, batch)
        sums = {}
        for term in self.setup.train.terms:
            error = comparison.error(term)
            sums[term.name] = comparison.cost(term, error)
            sums[monitor_name(term, self.loss.reports)] = comparison.moment(term, error, self.loss.reports)
        return sums

    def _compare(self, model: Forward, batch: Batch, terms: Sequence[Term]) -> Comparison:
        """Evaluates the model on a validation batch, with the baseline that the training labels give."""
        graph = batch.graph._replace(present_types=()) if self._scores_unseen_types else batch.graph
        outputs = model(graph, _derivatives(batch, terms), baseline_bias=self.setup.baseline_bias)
        return Comparison(outputs, batch)

    def score_sums(self, model: Forward, batch: Batch) -> Tensors:
        return self.scorer.sums(self._compare(model, batch, self.setup.val.terms))

    def scores(self, sums: Arrays, source: str) -> dict[str, float]:
        return self.scorer.metrics(sums)

    def metric_direction(self, metric: str) -> Literal["min", "max"] | None:
        """Returns `min`, since every metric is an error."""
        return "min"

    def _plotted(self) -> list[Term]:
        return [term for term in self.setup.val.terms if term.is_main]

    def examples(self, model: Forward, batch: Batch) -> list[Any]:
        """Returns each frame's labels and predictions, for the parity plot."""
        comparison = self._compare(model, batch, self._plotted())
        examples: list[Arrays] = [{} for _ in batch.graph.sizes]
        for term in self._plotted():
            labels = term.error(batch.labels[term.label.name], comparison.known)
            if term.label == ENERGY:  # Beside the differences between compositions, no error would show.
                labels = -comparison.baseline().error(term)
            both = torch.stack([labels, labels + comparison.error(term)], -1)
            for example, rows in zip(examples, comparison.by_frame(term, both), strict=True):
                example[term.name] = rows.flatten(0, 1).T.cpu().numpy()
        return examples

    def figures(self, examples: list[Any], source: str) -> "dict[str, Figure]":
        from runner.domains.atomistic.training.plots import parity_figure  # Matplotlib is slow to import.

        figure = parity_figure(examples, self._plotted()) if examples else None
        return {} if figure is None else {"parity": figure}

    def inspect(self, model: Forward, to_device: Callable[[Any], Any]) -> dict[str, float]:
        return self.setup.check(model, to_device)

    def write_logs(self, records: Sequence[Mapping[str, Any]], folder: Path) -> None:
        curve = self._curves.setdefault(folder, LearningCurve(folder / "lcurve.out"))
        curve.write(records, self.setup.train.terms, self.loss.reports)

    def write_predictions(
        self, model: Forward, to_device: Callable[[Any], Any], source: str, stem: Path, steps: int
    ) -> Path:
        """Writes the outputs for every validation frame as extended XYZ."""
        if steps != 1:
            raise InputError(
                "A model of atoms does not predict steps ahead. Remove that key, or run dynamics with the "
                "ASE calculator."
            )
        if source not in self.val:
            raise InputError("There are no frames to predict. Give data.val.")
        if doubts := [frames.doubt for frames in self.val[source].sets if frames.doubt]:
            raise InputError(doubts[0])
        rules = self.setup.rules
        path = stem.with_name(f"{stem.name}.extxyz")
        reader = rules.reader(rules.inputs())
        with path.open("w", encoding="utf-8") as file, torch.no_grad():
            for sample in self.val[source].read(range(len(self.val[source]))):
                frame = reader.read(sample)
                graph, pairs = graph_and_pairs(frame, rules)
                outputs = model(to_device(graph), pairs=pairs)
                file.write(format_prediction(sample, frame, outputs, rules, self._committee))
        return path

    def residuals(self, model: Forward, batch: Batch) -> list[Tensor]:
        terms = self.setup.train.terms
        comparison = Comparison(self.call(model, batch), batch)
        by_term = [
            comparison.by_frame(t, t.standardise(comparison.residuals(t), comparison.known)) for t in terms
        ]
        return [torch.cat([rows.flatten() for rows in parts]) for parts in zip(*by_term, strict=True)]

    def measurements(self, progress: Progress, num_groups: int, group_size: int) -> list[Measurement]:
        if self.setup.options.fitting.type not in HEADS_WITH_FORCES:
            return super().measurements(progress, num_groups, group_size)
        return group_measurements(self.setup.train.terms, progress.update_key, num_groups, group_size)

    def whole_measurements(self) -> list[Measurement]:
        if self.setup.options.fitting.type not in HEADS_WITH_FORCES:
            return super().whole_measurements()
        return whole_measurements(self.setup.train.terms)


def _derivatives(batch: Batch, terms: Sequence[Term]) -> tuple[str, ...]:
    """Returns the derivatives that the terms need. A batch without Hessian labels is spared the Hessian."""
    wanted = {DERIVATIVE_OF_LABEL.get(term.label.name) for term in terms}
    if any(term.label.name == "hessian" and len(batch.rows[term.name]) for term in terms):
        wanted.add("hessian")
    return tuple(sorted(filter(None, wanted)))
