"""A classifier for the rows of a CSV file."""

import csv
from pathlib import Path

import torch
from torch import nn


def read_table(path, inputs, label, classes):
    """Returns a data set of pairs: a row's `inputs` as numbers, and the index of its class."""
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    x = torch.tensor([[float(row[name]) for name in inputs] for row in rows])
    y = torch.tensor([classes.index(row[label]) for row in rows])
    return torch.utils.data.TensorDataset(x, y)


class Classifier(nn.Module):
    """Standardises the raw columns itself, so that the saved model takes them as they are in the file."""

    def __init__(self, mean, std, num_classes):
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))
        self.layers = nn.Sequential(nn.Linear(len(mean), 32), nn.GELU(), nn.Linear(32, num_classes))

    def forward(self, rows):
        return self.layers((rows - self.mean) / self.std)


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float()
