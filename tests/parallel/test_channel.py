"""The exchange of plain values between the ranks' hosts."""

import pickle
from datetime import timedelta
from fractions import Fraction
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from runner.parallel.world import Channel
from tests.support import processes

VALUES = [None, "a long message " * 1000, {"name": "water", "sums": torch.arange(5.0), "shape": (2, 3)}]


def assert_are_the_values(gathered):
    assert gathered[:2] == VALUES[:2]
    assert gathered[2] | {"sums": 0} == VALUES[2] | {"sums": 0}
    assert torch.equal(gathered[2]["sums"], VALUES[2]["sums"])


def gather_on_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    channel = Channel(dist.group.WORLD)
    with patch("runner.parallel.world.dist", wraps=dist, ReduceOp=dist.ReduceOp) as spy:
        assert_are_the_values(channel.gather(VALUES[rank]))
    assert [name for name, _, _ in spy.method_calls] == ["all_reduce", "all_gather"]

    with pytest.raises(pickle.UnpicklingError, match="Weights only"):
        channel.gather(Fraction(1, 3))

    # A rank that stays away makes the others fail after the group's timeout.
    group = dist.new_group()
    group.set_timeout(timedelta(seconds=0.2))
    if rank > 0:
        with pytest.raises(RuntimeError):
            Channel(group).gather(rank)
    channel.max([0])


def test_gather_brings_values_of_unequal_length_in_two_collectives(tmp_path):
    ranks = [processes.start(gather_on_rank, rank, tmp_path) for rank in range(3)]
    assert processes.exit_codes(ranks) == [0, 0, 0]


def test_gather_in_one_process_returns_its_own_value():
    assert Channel().gather("alone") == ["alone"]
