"""Aurora with random weights and LoRA beside our model with the same, on several kinds of grid."""

from datetime import UTC, datetime

import numpy as np
import torch
import xarray as xr
from aurora import Aurora, Batch, Metadata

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


def main(folder):
    """By grid, the largest difference in `2t` over Aurora's deviation."""
    torch.manual_seed(0)
    peer = Aurora(surf_vars=("2t",), static_vars=("lsm",), atmos_vars=("t",), use_lora=True, **SIZES).eval()
    for parameter in peer.requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    torch.save(peer.state_dict(), weights := folder / "aurora.ckpt")
    times, gaps = np.datetime64("2001-02-26", "ns") + np.arange(20) * np.timedelta64(6, "h"), {}
    for name, (lat, lon) in GRIDS.items():
        axes = {"time": times, "level": [850], "latitude": lat, "longitude": lon}
        air = xr.DataArray(275 + 10 * torch.randn(*map(len, axes.values())).numpy(), axes)
        surface = air.isel(level=0, drop=True)
        fields = xr.Dataset(
            {"t": air, "2t": surface + 5, "lsm": 1.0 * (surface.isel(time=0, drop=True) > 275)}
        )
        data = grid_data(saved(fields, folder / f"{name}.nc"), surf_vars=["2t"], atmos_vars=["t"])
        ours = Setup(data, **SIZES, **AS_AURORA, head_dim=16, aurora_file=str(weights)).model
        state = {key: values.values for key, values in fields.isel(time=[0, 1]).items()}
        tensors = {key: torch.tensor(values).float() for key, values in state.items()}
        place = Metadata(
            *(torch.tensor(each).float() for each in (lat, lon)),
            (datetime(2001, 2, 26, 6, tzinfo=UTC),),
            (850,),
        )
        batch = Batch({"2t": tensors["2t"][None]}, {"lsm": tensors["lsm"]}, {"t": tensors["t"][None]}, place)
        theirs = peer(batch).surf_vars["2t"][0, 0].numpy()
        gaps[name] = float(abs(ours.forecast(state, times[1])["2t"][0, 0, :32] - theirs).max() / 21.22)
    return gaps
