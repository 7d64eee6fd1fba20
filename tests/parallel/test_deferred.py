"""A model that is built without its weights gets those of a plain build."""

import pytest
import torch
from torch import nn

from runner.config.recipes import build
from runner.parallel.deferred import Deferred
from runner.parallel.parallelize import InitialValues
from runner.parallel.world import World
from runner.store.model_file import read_model
from tests.support.layouts import Tied
from tests.support.presets import TINY
from tests.support.runs import train


class Peculiar(nn.Module):
    """Reads its weights, and writes parts of them, while it is built."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 3, padding_idx=1)
        self.first = nn.Linear(3, 3)
        self.second = nn.Linear(3, 3)
        nn.init.orthogonal_(self.first.weight)
        self.second.weight.data.mul_(self.first.bias.sum().item())
        nn.init.trunc_normal_(self.second.bias)
        self.copy = nn.Parameter(self.second.weight.detach().clone())


def assert_deferral_changes_nothing(make):
    """Returns the share of the weights that took no memory."""
    torch.manual_seed(0)
    plain, after = make(), torch.rand(1)
    torch.manual_seed(0)
    with Deferred() as deferred:
        model = make()
    assert torch.rand(1) == after
    for parameter, expected in zip(model.parameters(), plain.parameters(), strict=True):
        fill = deferred.fill_of(parameter)
        assert torch.equal(fill(()) if fill else parameter, expected)
    held = sum(parameter.untyped_storage().nbytes() for parameter in model.parameters())
    return 1 - held / sum(parameter.nbytes for parameter in plain.parameters())


@pytest.mark.parametrize("name", ["transolver", "fno", "weather"])
def test_a_built_in_model_is_not_held(tmp_path, name):
    train(tmp_path, *TINY[name], "training.steps=0")
    assert assert_deferral_changes_nothing(lambda: build(read_model(tmp_path).recipe)) > 0.9


@pytest.mark.parametrize("make", [Tied, Peculiar])
def test_any_other_model_gets_its_values(make):
    assert_deferral_changes_nothing(make)


@pytest.mark.parametrize("name", ["transolver", "weather"])
def test_partitioning_gives_no_replaced_weight_its_memory_back(tmp_path, name):
    train(tmp_path, *TINY[name], "training.steps=0")
    with Deferred() as deferred:
        model = build(read_model(tmp_path).recipe)
        model.teachers = [nn.Linear(3, 3)]
    storages = [p.untyped_storage() for p in model.parameters() if deferred.fill_of(p)]
    InitialValues(model, World(device=torch.device("cpu")), deferred)
    assert storages and not any(storage.nbytes() for storage in storages)
    assert model.teachers[0].weight.untyped_storage().nbytes() == 36
