"""Carries a trained model's tensors over to other variables, levels, grids and sources."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runner.contracts import OptionError, named_tensors
from runner.domains.weather.data.names import plain_units
from runner.domains.weather.form import Form
from runner.domains.weather.grid import Grid
from runner.domains.weather.model.aurora import extend_history
from runner.domains.weather.model.esfm import ESFM
from runner.domains.weather.model.forecaster import Forecaster, channels
from runner.domains.weather.model.forecasting import ForecastModel, source_key
from runner.domains.weather.model.layers import key_of
from runner.domains.weather.model.normaliser import Normaliser
from runner.domains.weather.model.vocabulary import Vocabulary
from runner.domains.weather.options import ESFMOptions
from runner.domains.weather.options.model import ENSEMBLE_OPTIONS

log = logging.getLogger(__name__)


def ensemble_options(given: ESFMOptions, saved: ESFMOptions) -> dict[str, Any]:
    """Returns the ensemble options to use under `init.architecture`.

    A pretrained model with one member has no weights that depend on them, so it takes the given ones.
    """
    if saved.num_ensemble == 1:
        return {key: getattr(given, key) for key in ENSEMBLE_OPTIONS}
    # One member is the default, so it asks for nothing, and it would discard the ensemble's layers.
    if given.num_ensemble in (1, saved.num_ensemble):
        return {"num_ensemble": saved.num_ensemble}
    if saved.has_noise:
        return {}
    if saved.use_legacy_tails:
        problem = (
            f"the pretrained model has output heads for {saved.num_ensemble} members. Ask for that number."
        )
        raise OptionError("model.num_ensemble", given.num_ensemble, problem)
    if given.num_ensemble > saved.ensemble_rows:
        problem = (
            f"the pretrained model has a table of {saved.ensemble_rows} members. Ask for no more than that."
        )
        raise OptionError("model.num_ensemble", given.num_ensemble, problem)
    return {"num_max_ensembles": saved.ensemble_rows}


def position_delta(options: ESFMOptions) -> float:
    """Returns the `grid_deg_delta` that a model was trained with, which its data may have chosen."""
    forms = [Form.from_json(source["form"]) for source in options.sources.values()]
    return Vocabulary(forms, options).delta


def adapt(
    weights: Mapping[str, Tensor], origin: dict[str, Any], model: ESFM, given: Collection[str]
) -> dict[str, Tensor]:
    """Returns the tensors for `model`, made from the `weights` of the pretrained `ESFM(**origin)`.

    `given` names the sources that have a normalisation file. Only what the data or a first ensemble decides
    is added or dropped, so another architecture still shows up as a mismatch.
    """
    with torch.device("meta"):
        before = ESFM(**origin)
        keys = ["sources"]
        if before.options.num_ensemble == 1:
            keys += ["num_ensemble", *ENSEMBLE_OPTIONS]
        after = ESFM(**origin | {key: getattr(model.options, key) for key in keys})
    old, new = ({name for name, _ in each.named_parameters()} for each in (before, after))
    tensors = named_tensors(model)
    added = {name: tensors[name].detach().clone() for name in sorted((new - old) & tensors.keys())}
    for what, names in (
        ("Untrained tensors that this data or ensemble adds, which count as loaded below", added),
        ("Not needed for this data", old - new),
    ):
        if names:
            log.info("init_from: %s (%d): %s", what, len(names), ", ".join(sorted(names)))
    kept = {
        n: extend_history(w, tensors[n]) if n in tensors else w
        for n, w in weights.items()
        if n not in old - new
    }
    return _with_statistics(kept | added, before, model, given)


def adapt_custom(
    weights: Mapping[str, Tensor],
    origin: Mapping[str, Any],
    model: Forecaster,
    sources: Any,
    given: Collection[str],
) -> dict[str, Tensor]:
    """Returns the tensors for a `Forecaster`, as `adapt` does. The custom network's own stay as they are."""
    if (saved := channels(origin["sources"])) != channels(sources):
        log.warning(
            "init_from: the channels of the pretrained network held other fields than this data gives: %s.",
            saved,
        )
    return _with_statistics(weights, Forecaster(nn.Identity(), origin["sources"]), model, given)


def _with_statistics(
    weights: Mapping[str, Tensor], before: ForecastModel, model: ForecastModel, given: Collection[str]
) -> dict[str, Tensor]:
    """Replaces the normalisers in `weights` by those of `model`, except what each source inherits."""
    adapted = {name: tensor for name, tensor in weights.items() if not name.startswith("normalisers.")}
    adapted |= model.normalisers.state_dict(prefix="normalisers.")
    for source in model.sources:
        adapted |= _inherited_statistics(weights, before, model, source, source in given)
    return adapted


def _inherited_statistics(
    weights: Mapping[str, Tensor], before: ForecastModel, model: ForecastModel, source: str, has_file: bool
) -> dict[str, Tensor]:
    """Returns the buffers that one source inherits from the pretrained model's matching source.

    The mask of unobserved cells is never inherited, since it must describe the new data.
    """
    ours, label = model.normaliser(source), f"init_from, source {source}" if source else "init_from"
    if (predecessor := _predecessor(before, source, ours.form.grid, len(model.sources))) is None:
        log.info("%s: no saved source matches, so all statistics come from the new data.", label)
        return {}
    theirs, kept = before.normaliser(predecessor), []
    inherited: dict[str, Tensor] = {}
    same_cells = theirs.slots == ours.slots and theirs.form.grid.is_close(ours.form.grid)
    keeps_climatology = same_cells and before.anomalies and model.anomalies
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
    log.info(
        "%s: the pretrained model's means and standard deviations are kept for %s.",
        label,
        ", ".join(kept) or "no field",
    )
    if model.anomalies and not keeps_climatology:
        log.info(
            "%s: the pretrained model has no climatology for this grid and these times, so it is computed "
            "from the new data.",
            label,
        )
    return inherited


def _predecessor(before: ForecastModel, source: str, grid: Grid, num_sources: int) -> str | None:
    """Returns the saved source that `source` continues, if any.

    That is the source of the same name, or else the only one on the same cells. A single source continues a
    single saved one on any cells. Stations never continue a grid, nor the reverse.
    """
    grids = {name: before.normaliser(name).form.grid for name in before.sources}
    alike = [name for name in grids if grids[name].is_stations == grid.is_stations]
    if source in alike:
        return source
    if len(grids) > 1 or num_sources > 1:
        alike = [name for name in alike if grids[name].is_close(grid)]
    return alike[0] if len(alike) == 1 else None


def _common_fields(theirs: Normaliser, ours: Normaliser) -> Iterator[str]:
    """Yields the fields that both normalisers have, unless their files state different units."""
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
