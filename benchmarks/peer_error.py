"""Trains a peer for some seconds of CPU time, in the peers' environment, and prints its error as JSON.

Each peer has AdamW with a warm-up and a cosine schedule over that time. Only the updates are timed.
Given a training file alone, burgers and darcy are scored on its last tenth, which is held out. That is how
their learning rates were chosen.
"""

import argparse
import json
import math
import time
from datetime import UTC, datetime, timedelta

import torch
from peer_step import TRANSOLVERS, tiny_aurora, without_timm

LEARNING_RATES = {"burgers": 2e-2, "darcy": 5e-3, "era5": 2e-3}


def descend(model, loss, count, batch_size, rate, seconds, max_norm=None):
    # The fused kernel, which our runs use too, takes no complex weights.
    fused = not any(parameter.is_complex() for parameter in model.parameters())
    optimizer, start = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=fused), time.process_time()
    while (done := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = rate * min(done / 0.05, (1 + math.cos(math.pi * done)) / 2)
        optimizer.zero_grad()
        loss(torch.randint(count, (batch_size,))).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
    model.eval().requires_grad_(False)


def relative_l2(prediction, target):
    return ((prediction - target).flatten(1).norm(dim=1) / target.flatten(1).norm(dim=1)).mean()


def train_and_test(paths, key):
    """Returns an array of both files, or the first nine tenths and the last tenth of a single file's."""
    arrays = [torch.load(path, weights_only=True)[key].float().contiguous() for path in paths]
    return arrays if len(arrays) == 2 else arrays[0].tensor_split([len(arrays[0]) * 9 // 10])


def burgers(seconds, rate, *paths):
    """neuraloperator's FNO, which predicts the change in units of its deviation."""
    from neuralop.models import FNO

    frames, truth = train_and_test(paths, "y")
    given, wanted = (each.flatten(0, 1)[:, None] for each in (frames[:, :-1], frames[:, 1:]))
    mean, spread, change = given.mean(), given.std(), (wanted - given).std()
    model = FNO(n_modes=(16,), in_channels=1, out_channels=1, hidden_channels=24, n_layers=3)

    def step(u):
        return u + change * model((u - mean) / spread)

    descend(model, lambda rows: relative_l2(step(given[rows]), wanted[rows]), len(given), 32, rate, seconds)
    states = [truth[:, :1]]
    for _ in range(truth.shape[1] - 1):
        states.append(step(states[-1]))
    return relative_l2(torch.cat(states[1:], 1), truth[:, 1:])


def darcy(seconds, rate, *paths):
    """PhysicsNeMo's Transolver with the sizes of ours."""
    from physicsnemo.models.transolver import Transolver

    pairs = zip(train_and_test(paths, "x"), train_and_test(paths, "y"), strict=True)
    train, test = ([array.reshape(-1, 256, 1) for array in pair] for pair in pairs)
    (x_spread, x_mean), (y_spread, y_mean) = map(torch.std_mean, train)
    model = Transolver(
        1, 1, embedding_dim=2, structured_shape=(16, 16), use_te=False, **TRANSOLVERS["darcy"][1]
    )
    positions = torch.cartesian_prod(*[torch.linspace(0, 1, 16)] * 2)

    def error(x, y):
        output = model(fx=(x - x_mean) / x_spread, embedding=positions.expand(len(x), -1, -1))
        return relative_l2(output * y_spread + y_mean, y)

    descend(model, lambda rows: error(train[0][rows], train[1][rows]), len(train[0]), 4, rate, seconds, 1.0)
    return error(*test)


def era5(seconds, rate, path):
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

    descend(model, lambda rows: (weights * errors(rows + 6).abs()).mean(), 564, 4, rate, seconds, 1.0)
    return (weights * errors(torch.arange(582, 738)).square()).mean().sqrt()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=LEARNING_RATES)
    parser.add_argument("files", nargs="+", help="the training file and the test file, or ERA5's month")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rates", type=float, nargs="+", help="learning rates to try; by default the best")
    arguments, errors = parser.parse_args(), []
    train = {"burgers": burgers, "darcy": darcy, "era5": era5}[arguments.case]
    without_timm()
    for rate in arguments.rates or [LEARNING_RATES[arguments.case]]:
        torch.manual_seed(arguments.seed)
        errors.append(train(arguments.seconds, rate, *arguments.files).item())
    print(json.dumps({"errors": errors}))


if __name__ == "__main__":
    main()
