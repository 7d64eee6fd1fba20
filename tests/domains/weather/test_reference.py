import json

import numpy as np
import pytest
import torch

from runner.domains.weather import ESFM, ForecastLoss
from runner.domains.weather.form import Form, Variables
from runner.domains.weather.grid import Grid
from runner.domains.weather.model.aurora import load_aurora
from tests.support.folders import REFERENCE

pytestmark = pytest.mark.reference

FOLDER = REFERENCE / "earth-system"
LOSSES = json.loads((FOLDER / "losses.json").read_text())
MODELS = sorted(path.name for path in FOLDER.glob("model_*.npz"))


def names_under(arrays, prefix):
    return tuple(sorted(key.removeprefix(f"{prefix}/") for key in arrays if key.startswith(f"{prefix}/")))


def stack(arrays, prefix, variables):
    """(..., F, H, W) in float64."""
    parts = [arrays[f"{prefix}/surf/{name}"][..., None, :, :] for name in variables.surf]
    parts += [arrays[f"{prefix}/atmos/{name}"] for name in variables.atmos]
    return torch.from_numpy(np.concatenate(parts, -3)).double()


@pytest.mark.parametrize(
    "case", LOSSES["cases"], ids=lambda c: f"{c['name']}-{c['target']}-{c['latitude_weight']}"
)
def test_loss_matches_with_finite_gradients(case):
    arrays = np.load(FOLDER / "losses.npz")
    surf, atmos = names_under(arrays, "target/surf"), names_under(arrays, "target/atmos")
    variables = Variables(surf, atmos, tuple(range(arrays[f"target/atmos/{atmos[0]}"].shape[1])))
    members = stack(arrays, "members", variables).requires_grad_()
    target = stack(arrays, case["target"], variables)
    area = torch.from_numpy(Grid(arrays["lat"], np.arange(target.shape[-1])).area_weights())
    weights = {key: value for key, value in LOSSES.items() if key != "cases"}
    loss = ForecastLoss(**weights, **case["options"], latitude_weight=case["latitude_weight"])

    means = {
        name: total / target[:, variables.spans[name]].isfinite().sum().clamp(min=1)
        for name, total in loss.sums(members, target, area, variables).items()
    }
    total = sum(weight * means[name] for name, weight in loss.variable_weights(variables).items())
    total.backward()

    assert {k: v.item() for k, v in means.items()} == pytest.approx(case["expected_per_variable"], abs=1e-10)
    assert total.item() == pytest.approx(case["expected"], abs=1e-10)
    assert members.grad.isfinite().all() and members.grad.any()


@pytest.mark.parametrize("file", MODELS)
def test_model_matches(file):
    arrays = np.load(FOLDER / file)
    config = json.loads(str(arrays["config"]))

    class GridWithGivenAreas(Grid):
        def patch_root_areas(self, size, delta, float32):
            return torch.from_numpy(arrays["root_area"])

    grid = GridWithGivenAreas(arrays["lat"], arrays["lon"])
    assert grid.is_periodic == config.pop("periodic_longitude")
    inputs, outputs = (
        Variables(names_under(arrays, f"{p}/surf"), names_under(arrays, f"{p}/atmos"), tuple(arrays[levels]))
        for p, levels in (("input", "levels"), ("output", "levels_out"))
    )
    history, static_names = stack(arrays, "input", inputs), names_under(arrays, "input/static")
    static = torch.from_numpy(np.stack([arrays[f"input/static/{name}"] for name in static_names])).double()
    form = Form(inputs, outputs, static_names, grid, float(arrays["lead_hours"]), history.shape[1])
    slots = {"num_seasons": 1, "first_hour": 0, "every_hours": 24}
    source = {"form": form.to_json(), "slots": slots, "labels": {}, "fields_with_gaps": []}
    model = (
        ESFM(**{"stabilise_level_agg": False, "ensemble": "fixed"} | config, sources={"": source})
        .double()
        .eval()
    )
    weights = {name: torch.from_numpy(arrays[f"weights/{name}"]) for name in names_under(arrays, "weights")}
    assert load_aurora(model, weights) == ([], [])

    hours, rows = torch.from_numpy(arrays["time_hours"]), torch.arange(model.options.num_ensemble)[None]
    tokens = model.encoder(history, static, hours, form)
    results = {
        "encoder_out": tokens,
        "backbone_out": model.backbone(tokens, form.lead_hours, grid.is_periodic),
    }
    for key in results.keys() & arrays.keys():
        np.testing.assert_allclose(results[key].detach().flatten(1, 3), arrays[key], atol=1e-5, rtol=0)
    members = model.step(history, static, hours, rows, form)
    torch.testing.assert_close(members, stack(arrays, "output", outputs), atol=1e-5, rtol=0)


@pytest.mark.parametrize("file", MODELS)
@pytest.mark.parametrize("float32", [False, True])
def test_patch_areas_match(file, float32):
    arrays = np.load(FOLDER / file)
    size = json.loads(str(arrays["config"]))["patch_size"]
    areas = Grid(arrays["lat"], arrays["lon"]).patch_root_areas(size, 0.01, float32)
    np.testing.assert_allclose(areas, arrays["root_area"], rtol=1e-4)
