"""A domain of one's own: trajectories of a 1-D equation, learnt a step at a time and scored by roll-out."""

from pathlib import Path

import numpy as np
import torch

from runner.contracts import (
    Data,
    OptionError,
    Options,
    Source,
    Statistic,
    Task,
    derive_key,
    deviation,
    fingerprint,
    moments_of,
    option,
)


class Trajectories(Source):
    """Some of the trajectories in a file of shape (trajectories, times, points)."""

    def __init__(self, path, span):
        self.path, self.span, self.values = path, span, np.load(path, mmap_mode="r")

    def __len__(self):
        return len(self.span)

    def read(self, ids):
        return [np.array(self.values[self.span[index]]) for index in ids]

    def fingerprint(self):
        return fingerprint([self.span.start, self.span.stop], [self.path])


class WavesOptions(Options):
    path: str = option("waves.npy", "The trajectories.", path=True, machine=True)
    num_val: int = option(16, "The last so many are held out.", minimum=1)


class Waves(Data):
    options_class = WavesOptions

    def __init__(self, path, num_val):
        if not Path(path).is_file():
            raise OptionError("data.path", path, "no such file. write_waves.py makes one.")
        count = len(np.load(path, mmap_mode="r"))
        if num_val >= count:
            raise OptionError("data.num_val", num_val, f"the file has only {count} trajectories.")
        self.train = Trajectories(Path(path), range(count - num_val))
        self.val = Trajectories(Path(path), range(count - num_val, count))

    def task(self, loss, datasets):
        if loss is not None or len(datasets) > 1:
            raise OptionError("data", "Waves", "this data takes no loss, and cannot be mixed.")
        return RollOut(self)


class Stepper(torch.nn.Module):
    """Rolls any network out, in physical units: (samples, points) to (samples, steps, points)."""

    def __init__(self, network):
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("std", torch.ones(()))

    def forward(self, state, steps=1):
        states = [(state[:, None] - self.mean) / self.std]
        for _ in range(steps):
            states.append(states[-1] + self.network(states[-1]))
        return torch.cat(states[1:], 1) * self.std + self.mean


class RollOut(Task):
    objective = "rmse"

    def __init__(self, data):
        self.data = data

    def prepare(self, model, statistics):
        def measure(samples):
            return {"u": moments_of(np.ravel(samples))}

        (found,) = statistics([Statistic(name="u", source=self.data.train, settings={}, measure=measure)])
        self.mean, self.std = found["u"][1], deviation(found["u"])
        return {"_target_": "waves.Stepper", "network": model}

    def initialise(self, model):
        model.mean.fill_(self.mean)
        model.std.fill_(self.std)

    def collate(self, samples, draw):
        if draw.training:  # One step of each trajectory, chosen by the sample's own key.
            starts = [derive_key(key, "start") % (len(samples[0]) - 1) for key in draw.sample_keys]
            samples = [sample[start : start + 2] for sample, start in zip(samples, starts, strict=True)]
        states = torch.tensor(np.stack(samples), dtype=draw.dtype)
        return {"first": states[:, 0], "later": states[:, 1:]}

    def counts(self, batch):
        return {"mse": batch["later"].numel()}

    def loss_weights(self, progress):
        return {"mse": 1.0}

    def inputs(self, batch):
        return {"state": batch["first"], "steps": batch["later"].shape[1]}

    def loss_from(self, output, batch):
        return {"mse": ((output - batch["later"]) / self.std).square().sum()}

    def score_sums(self, model, batch):
        forecasts = {"rmse": self.call(model, batch), "persistence/rmse": batch["first"][:, None]}
        sums = {name: (each - batch["later"]).double().square().sum() for name, each in forecasts.items()}
        return sums | {"count": torch.tensor(batch["later"].numel())}

    def scores(self, sums, source):
        return {name: np.sqrt(sums[name] / sums["count"]) for name in ("rmse", "persistence/rmse")}

    def write_predictions(self, model, to_device, source, stem, steps):
        first = np.stack(self.data.val.read(range(len(self.data.val))))[:, 0]
        states = model(to_device(torch.tensor(first, dtype=torch.get_default_dtype())), steps)
        np.save(path := stem.with_suffix(".npy"), states.cpu().numpy())
        return path
