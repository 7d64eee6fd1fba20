"""Aurora with random weights and LoRA beside our model with the same, on several kinds of grid."""

from datetime import UTC, datetime

import numpy as np
import torch
import xarray as xr
from aurora import Aurora, Batch, Metadata, rollout

from tests.domains.weather.harness import Setup, grid_data, saved

SIZES = {"embed_dim": 32, "num_heads": 2, "patch_size": 4, "latent_levels": 4, "window_size": (2, 4, 4)}
SIZES |= {"encoder_depths": (2, 2), "encoder_num_heads": (2, 4), "mlp_ratio": 4.0}
SIZES |= {"decoder_depths": (2, 2), "decoder_num_heads": (4, 2)}
AS_AURORA = {"variable_aggregation": False, "stabilise_level_agg": False, "float32_patch_areas": True}
GRIDS = {
    "globe": (np.linspace(90, -90, 33)[:-1], np.arange(64) * 360 / 64),
    "both poles": (np.linspace(90, -90, 33), np.arange(64) * 360 / 64),
    "region": (60 - np.arange(32) / 4, np.arange(64) / 4),
}


def random_aurora(path, **options):
    """Returns an Aurora with random weights, which are saved at `path`."""
    torch.manual_seed(0)
    variables = {"surf_vars": ("2t",), "static_vars": ("lsm",), "atmos_vars": ("t",)}
    peer = Aurora(**variables, use_lora=True, **SIZES, **options).eval()
    for parameter in peer.requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    torch.save(peer.state_dict(), path)
    return peer


def gap(peer, weights, grid, steps=1, **options):
    """The largest difference in `2t` over Aurora's deviation."""
    lat, lon = GRIDS[grid]
    times = np.datetime64("2001-02-26", "ns") + np.arange(20) * np.timedelta64(6, "h")
    axes = {"time": times, "level": [850], "latitude": lat, "longitude": lon}
    air = xr.DataArray(275 + 10 * torch.randn(*map(len, axes.values())).numpy(), axes)
    surface = air.isel(level=0, drop=True)
    fields = xr.Dataset({"t": air, "2t": surface + 5, "lsm": 1.0 * (surface.isel(time=0, drop=True) > 275)})
    path = saved(fields, weights.with_name(f"{grid} {steps} {len(options)}.nc"))
    data = grid_data(path, surf_vars=["2t"], atmos_vars=["t"])
    ours = Setup(data, **SIZES, **options, head_dim=16, aurora_file=str(weights)).model
    state = {key: values.values for key, values in fields.isel(time=[0, 1]).items()}
    tensors = {key: torch.tensor(values).float() for key, values in state.items()}
    coordinates = (torch.tensor(each).float() for each in (lat, lon))
    place = Metadata(*coordinates, (datetime(2001, 2, 26, 6, tzinfo=UTC),), (850,))
    batch = Batch({"2t": tensors["2t"][None]}, {"lsm": tensors["lsm"]}, {"t": tensors["t"][None]}, place)
    theirs = np.stack([each.surf_vars["2t"][0, 0].numpy() for each in rollout(peer, batch, steps)])
    return float(abs(ours.forecast(state, times[1], steps=steps)["2t"][:, 0, :32] - theirs).max() / 21.22)


def main(folder):
    """The gaps on each grid, and in a roll-out whose first two steps each have their own LoRA."""
    peer = random_aurora(weights := folder / "single.ckpt")
    gaps = {grid: gap(peer, weights, grid) for grid in GRIDS}
    peer = random_aurora(weights := folder / "steps.ckpt", lora_mode="all", lora_steps=2)
    gaps["steps"] = gap(peer, weights, "globe", 3)
    gaps["one LoRA"] = gap(peer, weights, "globe", 3, **AS_AURORA, aurora_options=False)
    return gaps
