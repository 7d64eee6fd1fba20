"""Small files and a task with its model, built as the engine builds them."""

import numpy as np
import torch
import xarray as xr

from runner.contracts import Draw, Progress
from runner.domains.weather import ESFM, ForecastLoss, GridData

SMALL = {
    "_target_": "runner.domains.weather.ESFM",
    "embed_dim": 8,
    "num_heads": 2,
    "head_dim": 4,
    "patch_size": 2,
    "latent_levels": 2,
    "window_size": [2, 2, 2],
    "encoder_depths": [2, 1],
    "encoder_num_heads": [2, 2],
    "decoder_depths": [1, 2],
    "decoder_num_heads": [2, 2],
    "mlp_ratio": 1.0,
    "drop_path": 0.0,
}
FIXED = {"ensemble": "fixed", "num_max_ensembles": 5}
WINDOWS = {"train_window": ["2001-02-26", "2001-02-28"], "val_window": ["2001-03-01", "2001-03-02"]}
VARIABLES = {"surf_vars": ["2t", "msl"], "atmos_vars": ["t", "z"], "static_vars": ["lsm"]}


def globe(missing=0.0):
    """Five days of noise in the model's own order: 6-hourly, 5×7 cells, two levels."""
    generator = np.random.default_rng(0)
    coordinates = {
        "time": np.datetime64("2001-02-26", "ns") + np.arange(20) * np.timedelta64(6, "h"),
        "level": [500, 850],
        "latitude": np.linspace(80, -80, 5),
        "longitude": np.arange(7) * 360 / 7,
    }

    def noise(dims, mean):
        values = mean + generator.normal(size=[len(coordinates[dim]) for dim in dims])
        return dims, np.where(generator.random(values.shape) < missing, np.nan, values)

    air, surface = tuple(coordinates), ("time", "latitude", "longitude")
    fields = {
        "2t": noise(surface, 280),
        "msl": noise(surface, 1e3),
        "t": noise(air, 250),
        "z": noise(air, 5e3),
    }
    return xr.Dataset(fields | {"lsm": noise(surface[1:], 0.5)}, coordinates)


def band_areas(latitude):
    """WeatherBench 2's weights for a globe, in either order."""
    rising = np.sort(latitude.values)
    edges = np.deg2rad([-90, *(rising[1:] + rising[:-1]) / 2, 90])
    return xr.DataArray(np.diff(np.sin(edges)), {"latitude": rising}).sel(latitude=latitude)


def saved(dataset, path, **settings):
    dataset.to_netcdf(path, **settings)
    return str(path)


def grid_data(path, **options):
    return GridData(**{"path": path} | WINDOWS | VARIABLES | options)


def measure(requests):
    """Statistics merged from pieces of 7 samples."""
    results = [{} for _ in requests]
    for request, merged in zip(requests, results, strict=True):
        ids = range(len(request.source))
        for start in ids[::7]:
            for key, value in request.measure(request.source.read(ids[start : start + 7])).items():
                merged[key] = request.merge(merged[key], value) if key in merged else value
    return results


class Setup:
    """A float64 model whose weights are all random, so that no block is the identity."""

    def __init__(self, data, loss=None, **model):
        self.datasets = data if isinstance(data, dict) else {"": data}
        self.task = next(iter(self.datasets.values())).task(ForecastLoss(**loss or {}), self.datasets)
        self.recipe = self.task.prepare(SMALL | model, measure)
        torch.manual_seed(0)
        self.model = ESFM(**{key: value for key, value in self.recipe.items() if key != "_target_"}).double()
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter += 0.2 * torch.randn_like(parameter)
        self.task.initialise(self.model)
        self.task.load_pretrained(self.model)

    def batch(self, ids, source="", training=True, update_key=1):
        data = self.datasets[source]
        draw = Draw(
            source=source, training=training, dtype=torch.float64, update_key=update_key, sample_keys=ids
        )
        return self.task.collate((data.train if training else data.val).read(ids), draw)

    def gradients(self, *pieces, source=""):
        """Of one update, whose samples come in `pieces`."""
        batches = [self.batch(ids, source) for ids in pieces]
        weights = self.task.loss_weights(
            Progress(step=0, total_steps=1, lr_ratio=1, source=source, update_key=1)
        )
        counts = {term: sum(self.task.counts(batch)[term] for batch in batches) for term in weights}
        self.model.train().zero_grad()
        for batch in batches:
            sums = self.task.loss_sums(self.model, batch)
            sum(weights[term] * sums[term] / max(counts[term], 1) for term in sums).backward()
        return {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}

    @torch.no_grad()
    def scores(self, source="", batch_size=64):
        ids = range(len(self.datasets[source].val))
        batches = (self.batch(ids[start : start + batch_size], source, False) for start in ids[::batch_size])
        sums = [self.task.score_sums(self.model.eval(), batch) for batch in batches]
        return self.task.scores({key: sum(part[key] for part in sums).numpy() for key in sums[0]}, source)
