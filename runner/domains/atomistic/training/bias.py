"""Fits the output bias of a model that has weights already."""

import dataclasses
import logging
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from runner.contracts import Arrays, InputError
from runner.domains.atomistic.data import Frame, Sample
from runner.domains.atomistic.graph import build_graph
from runner.domains.atomistic.model import AtomicModel
from runner.domains.atomistic.training.least_squares import refit_bias, unexplained
from runner.domains.atomistic.training.setup import Setup
from runner.domains.atomistic.training.survey import Surveyor, merge_surveys

log = logging.getLogger(__name__)

FRAMES_TO_PREDICT = 2000
"""The bias is fitted to the errors on about this many evenly spaced training frames."""
POOR_FIT = 3.0
"""A fit of the new types alone is reported if it leaves this many times the error of a fit of all types."""


def take_own_bias(model: AtomicModel, setup: Setup, fresh: Collection[str] | None) -> bool:
    """Makes a model predict its own energies, if its weights may be trained but came without an output bias.

    Such weights are those of a bare state dict, or those that the network has when it is built. A bias that
    is fitted to the labels would count their energies twice. `fresh` has the names of the tensors that were
    not loaded from `init_from`, and is None without that key. Returns whether the bias was replaced.
    """
    if fresh is None:
        lacks_bias = model.family.brings_weights
    else:
        lacks_bias = setup.spec.starts_from_state_dict and "fitting.bias" in fresh
    if not lacks_bias or (own := model.family.own_bias(model)) is None:
        return False
    model.fitting.bias.copy_(own)
    _store(model, _with_presets(model)[0])
    return True


@contextmanager
def evaluating(model: AtomicModel) -> Iterator[None]:
    """Puts a model into evaluation mode for a while, so that a fit changes none of its running statistics."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def set_bias(model: AtomicModel, setup: Setup) -> None:
    """Fits the bias to the labels. Types that the data lacks keep theirs."""
    _store(model, refit_bias(setup.survey, setup.rules, *_with_presets(model)))


def change_bias(model: AtomicModel, setup: Setup, new_types: np.ndarray | None = None) -> None:
    """Adds the fit of the model's errors to the bias of the `new_types`, or of all if there are none."""
    bias, is_free = _with_presets(model)
    _store(model, bias)
    missed = _survey_errors(model, setup)
    zeros = np.zeros_like(bias)
    shift = joint = refit_bias(missed, setup.rules, zeros, is_free)
    if new_types is not None and new_types.any() and setup.options.fitting.distinguish_types:
        shift = refit_bias(missed, setup.rules, zeros, is_free & new_types)
        if "frame_fit" in missed and unexplained(missed, shift) > POOR_FIT * unexplained(missed, joint):
            log.warning(
                "Only the new types' bias was fitted, which leaves an error of %.3g per frame. If this "
                "data has another zero of energy than the pretrained model's data, use init.bias=change, "
                "which leaves %.3g.",
                unexplained(missed, shift),
                unexplained(missed, joint),
            )
    _store(model, bias + shift)


def _with_presets(model: AtomicModel) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (types, width) bias with its presets, and the (types,) mask of those without one."""
    bias = model.fitting.bias.cpu().numpy().copy()
    is_free = np.ones(len(bias), dtype=bool)
    for name, values in model.options.pinned_bias.items():
        index = model.rules.type_index("preset_out_bias", name)
        bias[index], is_free[index] = values, False
    return bias, is_free


def _store(model: AtomicModel, bias: np.ndarray) -> None:
    model.fitting.bias.copy_(torch.from_numpy(bias))


def _survey_errors(model: AtomicModel, setup: Setup) -> Arrays:
    """Surveys label − prediction, as if it were the labels."""
    surveyor = Surveyor(setup.train.reader, setup.finder, setup.train.terms)
    names = {surveyor.frame_label.name, surveyor.atom_label.name}
    survey: Arrays = {}
    for frame in _labelled_frames(setup, names):
        with torch.no_grad():
            outputs = model(build_graph([frame], setup.finder), ())
        errors = {n: frame.arrays[n] - outputs[n].cpu().numpy() for n in names & frame.arrays.keys()}
        if not all(np.isfinite(values).all() for values in errors.values()):
            raise InputError(
                f"{frame.location}: the model's output is not finite, so no bias can be fitted. Check the "
                "model's weights, and this frame."
            )
        survey = merge_surveys([survey, surveyor.labels([dataclasses.replace(frame, arrays=errors)])])
    return survey


def _labelled_frames(setup: Setup, names: set[str]) -> Iterator[Frame]:
    """Yields about `FRAMES_TO_PREDICT` evenly spaced frames of the sets that have any of these labels."""
    every = [
        pair for source in setup.spec.train for pair in source.by_set() if names & set(pair[0].first_with)
    ]
    stride = math.ceil(sum(len(numbers) for _, numbers in every) / FRAMES_TO_PREDICT)
    for frames, numbers in every:
        for number in numbers[::stride].tolist():
            yield setup.train.reader.read(Sample(frames, number))
