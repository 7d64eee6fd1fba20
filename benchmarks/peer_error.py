"""Trains a peer for some seconds, in the peers' environment. usage: peer_error.py CASE SECONDS SEED FILE...

Each has AdamW with a warm-up and a cosine schedule by the clock, at the best rate that we know for it.
"""

import json
import math
import sys
import time
from datetime import UTC, datetime, timedelta

import torch
from peer_step import TRANSOLVERS, tiny_aurora, without_timm


def descend(model, loss, count, batch_size, rate, seconds, max_norm=None):
    optimizer, start = torch.optim.AdamW(model.parameters(), weight_decay=0), time.perf_counter()
    while (done := (time.perf_counter() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = rate * min(done / 0.05, (1 + math.cos(math.pi * done)) / 2)
        optimizer.zero_grad()
        loss(torch.randint(count, (batch_size,))).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    model.eval().requires_grad_(False)


def relative_l2(prediction, target):
    return ((prediction - target).flatten(1).norm(dim=1) / target.flatten(1).norm(dim=1)).mean()


def burgers(seconds, *paths):
    """neuraloperator's FNO, which predicts the change in units of its deviation."""
    from neuralop.models import FNO

    frames, truth = (torch.load(path, weights_only=True)["y"].float() for path in paths)
    given, wanted = (each.flatten(0, 1)[:, None] for each in (frames[:, :-1], frames[:, 1:]))
    mean, spread, change = given.mean(), given.std(), (wanted - given).std()
    model = FNO(n_modes=(16,), in_channels=1, out_channels=1, hidden_channels=24, n_layers=3)

    def step(u):
        return u + change * model((u - mean) / spread)

    descend(model, lambda rows: relative_l2(step(given[rows]), wanted[rows]), len(given), 32, 2e-2, seconds)
    states = [truth[:, :1]]
    for _ in range(truth.shape[1] - 1):
        states.append(step(states[-1]))
    return relative_l2(torch.cat(states[1:], 1), truth[:, 1:])


def darcy(seconds, *paths):
    """PhysicsNeMo's Transolver with the sizes of ours."""
    from physicsnemo.models.transolver import Transolver

    train, test = (
        [torch.load(path, weights_only=True)[key].float().reshape(-1, 256, 1) for key in "xy"]
        for path in paths
    )
    (x_spread, x_mean), (y_spread, y_mean) = map(torch.std_mean, train)
    model = Transolver(
        1, 1, embedding_dim=2, structured_shape=(16, 16), use_te=False, **TRANSOLVERS["darcy"][1]
    )
    positions = torch.cartesian_prod(*[torch.linspace(0, 1, 16)] * 2)

    def error(x, y):
        output = model(fx=(x - x_mean) / x_spread, embedding=positions.expand(len(x), -1, -1))
        return relative_l2(output * y_spread + y_mean, y)

    descend(model, lambda rows: error(train[0][rows], train[1][rows]), len(train[0]), 4, 5e-3, seconds, 1.0)
    return error(*test)


def era5(seconds, path):
    """Aurora with the sizes of ours, six hours ahead. Its one variable in the air repeats the surface's."""
    import xarray
    from aurora import Batch, Metadata

    month = xarray.load_dataset(path)
    fields, lat, lon = (torch.tensor(month[name].values).float() for name in ("t2m", "latitude", "longitude"))
    model = tiny_aurora(surf_stats={"2t": (fields[:576].mean().item(), fields[:576].std().item())})
    weights = lat.deg2rad().cos()[:, None] / lat.deg2rad().cos().mean()

    def errors(hours):
        times = tuple(datetime(2019, 3, 1, tzinfo=UTC) + timedelta(hours=hour) for hour in hours.tolist())
        given = torch.stack([fields[hours - 6], fields[hours]], 1)
        place = Metadata(lat, lon + 20, times, (850,))
        batch = Batch({"2t": given}, {"lsm": torch.zeros(32, 48)}, {"t": given[:, :, None]}, place)
        return model(batch).surf_vars["2t"][:, 0] - fields[hours + 6]

    descend(model, lambda rows: (weights * errors(rows + 6).abs()).mean(), 564, 4, 2e-3, seconds, 1.0)
    return (weights * errors(torch.arange(582, 738)).square()).mean().sqrt()


if __name__ == "__main__":
    case, seconds, seed, *paths = sys.argv[1:]
    without_timm()
    torch.manual_seed(int(seed))
    error = {"burgers": burgers, "darcy": darcy, "era5": era5}[case](float(seconds), *paths)
    print(json.dumps({"error": error.item()}))
