"""Writes data of many files, frames or rows. Each function returns the overrides that train on it."""

import numpy as np
import pandas as pd
import xarray as xr

POTENTIAL = ["experiment=potential", "data=atoms", "training.batch_size=2"]
WEATHER = ["experiment=weather", "training.batch_size=1", "model.embed_dim=8", "model.head_dim=4"]
SITES = 2.5 * np.indices((3, 3, 3)).reshape(3, -1).T


def netcdf_files(folder, count):
    """A day each. The last two validate."""
    generator, days = np.random.default_rng(0), pd.date_range("2000-01-01", periods=count)
    for day in days:
        axes = {"time": pd.date_range(day, periods=4, freq="6h")}
        axes |= {"latitude": np.linspace(58, 50, 8), "longitude": np.linspace(-10, 2, 8)}
        field = xr.DataArray(280 + generator.normal(size=(4, 8, 8)), axes)
        field.to_dataset(name="t2m").to_netcdf(folder / f"{day:%F}.nc")
    return [*WEATHER, "data=grid", f"data.path={folder}", "data.surf_vars=[2t]", *_windows(days)]


def table_rows(folder, count):
    """Hourly reports of 100 stations."""
    generator, hours = np.random.default_rng(0), pd.date_range("2000-01-01", periods=count // 100, freq="h")
    stations, places = np.tile(np.arange(100), len(hours)), generator.uniform(-60, 60, (2, 100)).round(4)
    columns = {"station": np.char.add("S", stations.astype(str)), "time": hours.repeat(100)}
    columns |= {"lat": places[0, stations], "lon": places[1, stations]}
    columns |= {name: generator.normal(280, 9, len(stations)).round(2) for name in ("temp", "dew")}
    pd.DataFrame(columns).to_csv(folder / "reports.csv", index=False)
    data = ["data=stations", f"data.path={folder}/reports.csv", "data.surf_vars=[temp,dew]"]
    return [*WEATHER, *data, *_windows(hours[::24])]


def _windows(days):
    return [
        f"data.train_window=[{days[0]:%F},{days[-3]:%F}]",
        f"data.val_window=[{days[-2]:%F},{days[-1]:%F}]",
    ]


def write_system(system, sites, box, generator):
    """Four rattled frames with random labels."""
    (system / "set.000").mkdir(parents=True)
    (system / "type.raw").write_text("0 " * len(sites))
    (system / "type_map.raw").write_text("Cu")
    arrays = {
        "coord": sites + generator.normal(0, 0.1, (4, *sites.shape)),
        "box": np.tile(np.diag(box), (4, 1, 1)),
        "energy": generator.normal(size=4),
        "force": generator.normal(size=(4, *sites.shape)),
    }
    for name, values in arrays.items():
        np.save(system / "set.000" / name, values.reshape(4, -1))


def systems(folder, count):
    generator = np.random.default_rng(0)
    for name in [*(f"train/{number}" for number in range(count)), "val"]:
        write_system(folder / name, SITES, [7.5] * 3, generator)
    return [*POTENTIAL, f"data.train={folder}/train", f"data.val={folder}/val"]


def xyz_frames(folder, count):
    generator, lines = np.random.default_rng(0), ("Cu" + " %.5f" * 6 + "\n") * len(SITES)
    header = f'{len(SITES)}\nLattice="7.5 0 0 0 7.5 0 0 0 7.5" Properties=species:S:1:pos:R:3:forces:R:3'
    for split, size in (("train", count), ("val", 4)):
        with (folder / f"{split}.xyz").open("w") as file:
            for _ in range(size):
                values = np.c_[SITES, 0 * SITES] + generator.normal(0, 0.1, (len(SITES), 6))
                file.write(f"{header} energy={generator.normal():.5f}\n{lines % tuple(values.flat)}")
    return [*POTENTIAL, f"data.train={folder}/train.xyz", f"data.val={folder}/val.xyz"]
