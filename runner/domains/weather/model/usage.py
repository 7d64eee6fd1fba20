"""Builds the data config with which `predict` and `evaluate` read new files for an exported model."""

from collections.abc import Iterable

from runner.contracts import Recipe
from runner.domains.weather.form import COMPUTED_FORCINGS
from runner.domains.weather.model.normaliser import Normaliser


def data_config(normaliser: Normaliser) -> Recipe:
    """Returns the data config, without a path or windows, that reads files for one source of a model."""
    form, labels = normaliser.form.with_angles, normaliser.labels
    inputs, outputs = form.inputs, form.outputs

    def listed(names: Iterable[str]) -> list[str]:
        return sorted({labels[name] for name in names})

    names = [*inputs.spans, *outputs.spans, *form.static_fields]
    renamed = {labels[name]: name.removeprefix("static_") for name in names}
    mapping = {label: name for label, name in renamed.items() if label != name}
    return {
        "_target_": f"runner.domains.weather.{'StationData' if form.grid.is_stations else 'GridData'}",
        "train_window": None,
        "surf_vars": listed(inputs.surf + outputs.surf),
        "atmos_vars": listed(inputs.atmos + outputs.atmos),
        "static_vars": listed(form.static_fields),
        "atmos_levels": list(inputs.levels) or None,
        "output_levels": list(outputs.levels) or None,
        "input_only": listed(form.forcings.spans),
        "output_only": listed(outputs.spans.keys() - inputs.spans.keys()),
        "computed_forcings": [key for key, fields in COMPUTED_FORCINGS.items() if fields[0] in form.computed],
        "boundary_cells": form.boundary_cells,
        "history": form.history,
        **({"lead_months": form.lead_months} if form.lead_months else {"lead_hours": form.lead_hours}),
        **normaliser.reader_options,
        "directions": listed(dict(normaliser.form.directions)),
        "variable_name_mapping": mapping | normaliser.reader_options.get("variable_name_mapping", {}),
    }
