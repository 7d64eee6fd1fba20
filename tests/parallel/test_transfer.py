"""A batch's way from the loader to the rank, and the step's talk between hosts."""

from typing import NamedTuple

import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.parallel.transfer import move, pack
from runner.parallel.world import Channel
from tests.support.runs import TINY_DARCY, train

DTYPES = [torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.float64, torch.complex64]
TENSORS = st.builds(
    lambda shape, dtype, is_turned: (lambda x: x.transpose(0, -1) if is_turned and shape else x)(
        torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)
    ),
    st.lists(st.integers(0, 4), max_size=3),
    st.sampled_from(DTYPES),
    st.booleans(),
)


class Batch(NamedTuple):
    tensors: list
    rest: dict


@given(st.lists(TENSORS, max_size=5))
def test_a_packed_batch_comes_back_whole_from_one_buffer(tensors):
    batch = Batch(tensors, {"name": "water", "none": None, "count": 3})
    arrived = move(pack(batch, pinned=False), torch.device("cpu"))
    assert type(arrived) is Batch
    assert arrived.rest == batch.rest
    torch.testing.assert_close(arrived.tensors, tensors, rtol=0, atol=0)
    assert len({tensor.untyped_storage().data_ptr() for tensor in arrived.tensors}) <= 1


def test_changing_one_tensor_of_a_batch_spoils_no_other():
    x, y = move(pack([torch.ones(2), torch.ones(2)], pinned=False), torch.device("cpu"))
    loss = ((weight := torch.ones(2, requires_grad=True)) * x).sum()
    y += 1
    loss.backward()
    assert weight.grad.tolist() == [1, 1]


def test_a_step_has_one_collective_between_hosts(tmp_path, monkeypatch):
    calls, reduce = [], Channel._reduce
    monkeypatch.setattr(Channel, "_reduce", lambda *given: calls.append(1) or reduce(*given))

    def count(steps):
        calls.clear()
        rarely = [f"{section}.every_steps=100" for section in ("validation", "logging", "checkpoint")]
        train(tmp_path / str(steps), *TINY_DARCY, *rarely, f"training.steps={steps}")
        return len(calls)

    assert count(9) - count(4) == 5
