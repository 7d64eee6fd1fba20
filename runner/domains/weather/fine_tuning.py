"""Carries a trained model's tensors over to other variables, levels, grids and sources."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from runner.contracts import OptionError, named_tensors
from runner.domains.weather.data.names import plain_units
from runner.domains.weather.form import Form
from runner.domains.weather.grid import Grid
from runner.domains.weather.model.aurora import extend_history
from runner.domains.weather.model.esfm import ESFM, source_key
from runner.domains.weather.model.layers import key_of
from runner.domains.weather.model.normaliser import Normaliser
from runner.domains.weather.model.vocabulary import Vocabulary
from runner.domains.weather.options import ESFMOptions

log = logging.getLogger(__name__)

HARMLESS_OPTIONS = ("sources", "drop_path", "attention_dropout", "num_ensemble")
"""They may differ from the origin's without changing what a weight means."""
ENSEMBLE_OPTIONS = ("num_ensemble", "num_max_ensembles", "ensemble_adaln_scale_bias")
"""A model with one member has no weights that depend on them."""


def saved_architecture(given: ESFMOptions, saved: ESFMOptions) -> dict[str, Any]:
    """The options under `init.architecture`: the saved ones wherever the saved weights depend on them."""
    ours, theirs = given.as_dict(), saved.as_dict()
    options = theirs | {key: ours[key] for key in _free_options(saved)}
    if saved.num_ensemble > 1:
        if given.num_ensemble > saved.ensemble_rows:
            problem = f"init_from has a table of {saved.ensemble_rows} members. Ask for no more than that."
            raise OptionError("model.num_ensemble", given.num_ensemble, problem)
        # One member is the default, so it asks for nothing, and it would discard the ensemble's layers.
        options["num_ensemble"] = given.num_ensemble if given.num_ensemble > 1 else saved.num_ensemble
        if options["num_ensemble"] != saved.num_ensemble:
            options["num_max_ensembles"] = saved.ensemble_rows

    def differences(others: dict[str, Any]) -> str:
        keys = (key for key in options if key != "sources" and others[key] not in (None, options[key]))
        return "; ".join(f"model.{key}={options[key]}, not {others[key]}" for key in keys)

    if kept := differences(theirs):
        log.info("init.architecture: the config overrides the saved model: %s.", kept)
    if replaced := differences(ours):
        log.warning("init.architecture: the saved model overrides the config: %s.", replaced)
    return options


def _free_options(saved: ESFMOptions) -> tuple[str, ...]:
    return HARMLESS_OPTIONS + (ENSEMBLE_OPTIONS if saved.num_ensemble == 1 else ())


def position_delta(options: ESFMOptions) -> float:
    """The `grid_deg_delta` that a model was trained with, which its data may have chosen."""
    forms = [Form.from_json(source["form"]) for source in options.sources.values()]
    return Vocabulary(forms, options).delta


def adapt(
    weights: Mapping[str, Tensor], origin: dict[str, Any], model: ESFM, given: Collection[str]
) -> dict[str, Tensor]:
    """The tensors for `model`, from those of `ESFM(**origin)`. The sources `given` have a normalisation file.

    Only what the data or a first ensemble decides is added or dropped, so another architecture still shows
    up as a mismatch.
    """
    with torch.device("meta"):
        before = ESFM(**origin)
        keys = ("sources", *(ENSEMBLE_OPTIONS if before.options.num_ensemble == 1 else ()))
        after = ESFM(**origin | {key: getattr(model.options, key) for key in keys})
    _warn_of_other_options(before, model)
    old, new = ({name for name, _ in each.named_parameters()} for each in (before, after))
    tensors = named_tensors(model)
    added = {name: tensors[name].detach().clone() for name in sorted((new - old) & tensors.keys())}
    for what, names in (("New for this data or ensemble", added), ("Not needed for this data", old - new)):
        if names:
            log.info("init_from: %s (%d): %s", what, len(names), ", ".join(sorted(names)))
    adapted = {
        name: extend_history(weights[name], tensors[name]) if name in tensors else weights[name]
        for name in weights
        if name not in old - new and not name.startswith("normalisers.")
    }
    adapted |= added | model.normalisers.state_dict(prefix="normalisers.")
    for source in model.options.sources:
        adapted |= _inherited_statistics(weights, before, model, source, source in given)
    return adapted


def _warn_of_other_options(before: ESFM, model: ESFM) -> None:
    """Many options change what the weights mean and no shape, so strict loading cannot notice them."""
    keys = [key for key in ESFMOptions.declared() if key not in _free_options(before.options)]
    pairs = {key: (getattr(before.options, key), getattr(model.options, key)) for key in keys}
    pairs["grid_deg_delta"] = before.encoder.vocabulary.delta, model.encoder.vocabulary.delta
    pairs.pop("num_max_ensembles", None)  # Another number of rows is another shape.
    if changes := [f"model.{key} was {old}, not {new}" for key, (old, new) in pairs.items() if old != new]:
        log.warning("init_from: %s. init.architecture=true keeps the source's.", "; ".join(changes))


def _inherited_statistics(
    weights: Mapping[str, Tensor], before: ESFM, model: ESFM, source: str, has_file: bool
) -> dict[str, Tensor]:
    """The buffers of one source that its predecessor supplies. Gaps always describe the new data."""
    ours, label = model.normaliser(source), f"init_from, source {source}" if source else "init_from"
    if (predecessor := _predecessor(before, source, ours.form.grid, len(model.options.sources))) is None:
        log.info("%s: no saved source matches, so all statistics come from the new data.", label)
        return {}
    theirs, kept = before.normaliser(predecessor), []
    inherited: dict[str, Tensor] = {}
    same_cells = theirs.slots == ours.slots and theirs.form.grid.is_close(ours.form.grid)
    keeps_climatology = same_cells and before.options.anomalies and model.options.anomalies
    for field in _common_fields(theirs, ours):
        old, new = (f"normalisers.{source_key(s)}.fields.{key_of(field)}" for s in (predecessor, source))
        unobserved = weights.get(f"{old}.unobserved", torch.tensor(False))
        if unobserved.all():
            continue
        if not has_file:
            kept.append(field)
            inherited |= {f"{new}.{part}": weights[f"{old}.{part}"] for part in ("location", "scale")}
        if keeps_climatology and field in ours.form.fields:
            measured, saved = ours[field].climatology, weights[f"{old}.climatology"]
            inherited[f"{new}.climatology"] = torch.where(unobserved, measured, saved)
    log.info("%s: saved means and deviations for %s.", label, ", ".join(kept) or "no field")
    if model.options.anomalies and not keeps_climatology:
        log.info("%s: no saved climatology has these cells and times, so the new data gives it.", label)
    return inherited


def _predecessor(before: ESFM, source: str, grid: Grid, num_sources: int) -> str | None:
    """The saved source of this name, or the only one on these cells, or between single sources that one."""
    grids = {name: before.normaliser(name).form.grid for name in before.options.sources}
    alike = [name for name in grids if grids[name].is_stations == grid.is_stations]
    if source in alike:
        return source
    if len(grids) > 1 or num_sources > 1:
        alike = [name for name in alike if grids[name].is_close(grid)]
    return alike[0] if len(alike) == 1 else None


def _common_fields(theirs: Normaliser, ours: Normaliser) -> Iterator[str]:
    """Those that both have, unless their files state different units."""
    form = ours.form
    variables = {
        field: name
        for stack in (form.inputs, form.outputs)
        for field, (name, _) in zip(stack.fields, stack.members, strict=True)
    }
    for field in form.fields + form.static_fields:
        units = {plain_units(each.units.get(variables.get(field, field), "")) for each in (theirs, ours)}
        if key_of(field) in theirs.fields and len(units - {""}) < 2:
            yield field
