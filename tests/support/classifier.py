"""A small classification problem with its losses and collate functions, written as a user would."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

from tests.support.runs import compose


class Blobs(torch.utils.data.Dataset):
    """Three classes. With `rare`, all samples but that many are of class 0."""

    def __init__(self, count, seed=0, rare=None, target="class"):
        generator = torch.Generator().manual_seed(seed)
        self.x = torch.randn(count, 4, generator=generator, dtype=torch.float64)
        self.y = self.x[:, :3].argmax(1)
        if rare is not None:
            self.y[rare:] = 0
            self.y[:rare] = 2
        if target == "vector":
            self.y = functional.normalize(self.x[:, :3].flip(1))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]


class Classifier(nn.Module):
    repeated_blocks = ("first", "last")
    pipeline_plan = ("first", "last")

    def __init__(self, dropout=0.0, batch_norm=False):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 3)
        self.middle = nn.Sequential(nn.BatchNorm1d(6) if batch_norm else nn.Identity(), nn.Dropout(dropout))

    def forward(self, x):
        return self.last(self.middle(self.first(x).tanh()))


class Clip(Classifier):
    """Returns embeddings, and a learnt temperature that belongs to no sample."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return {"embedding": super().forward(x), "scale": self.scale.exp()}


def contrastive(output, target, reduction="mean"):
    own = torch.arange(len(output), device=output.device)
    return functional.cross_entropy(output @ target.T, own, reduction=reduction)


def clip_loss(output, target):
    return contrastive(output["scale"] * output["embedding"], target)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("classes", torch.tensor([1.0, 1.0, 9.0]))

    def forward(self, output, target):
        return functional.cross_entropy(output, target, self.classes.to(output.dtype))


def dice(output, target):
    chances, truth = output.softmax(1), functional.one_hot(target, 3)
    return 1 - (2 * (chances * truth).sum(0) / (chances + truth).sum(0)).mean()


def triplet(output, target):
    """Is exactly 0 for a batch in which no label is repeated, or all are the same."""
    distances, same = (output[:, None] - output).square().sum(2), target[:, None] == target
    valid = (same & ~torch.eye(len(target), dtype=torch.bool))[:, :, None] & ~same[:, None]
    margins = (distances[:, :, None] - distances[:, None] + 1).relu()
    return (margins * valid).sum() / valid.sum().clamp_min(1)


def mixup(samples):
    x, y = default_collate(samples)
    share, partner, y = np.random.beta(1, 1), torch.randperm(len(x)), functional.one_hot(y, 3).to(x.dtype)
    return share * x + (1 - share) * x[partner], share * y + (1 - share) * y[partner]


def part(name, **arguments):
    """Returns the recipe of a class of this module, or of a function, which is then passed and not called."""
    return {"_target_": f"{__name__}.{name}", **arguments} | ({"_partial_": True} if name.islower() else {})


def classifier(run_dir, *keys, dataset=None, data=None, **parts):
    """Returns the config of six fp64 steps of SGD, on batches of 7 out of 17 samples."""
    usual = ["training.steps=6", "training.batch_size=7", "training.precision=fp64", "logging.every_steps=1"]
    usual += ["training.max_grad_norm=null"]
    splits = {"train": {"count": 17}, "val": {"count": 10, "seed": 1}}
    return compose(run_dir, *usual, *keys) | {
        "model": part("Classifier"),
        "loss": {"_target_": "torch.nn.CrossEntropyLoss"},
        "optimizer": {"_target_": "torch.optim.SGD", "momentum": 0.5},
        "schedule": {"_target_": "runner.optim.Constant", "start_lr": 0.1},
        "data": {
            "_target_": "runner.data.Datasets",
            **{name: part("Blobs", **sizes, **dataset or {}) for name, sizes in splits.items()},
            **(data or {}),
        },
        **parts,
    }
