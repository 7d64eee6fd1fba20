"""Compiled training and the hand-written shortcuts, against the plain eager formulas."""

import copy
import sys

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from runner.domains import atomistic
from runner.domains.atomistic.model import compiled
from runner.parallel.shards import local
from tests.domains.atomistic.harness import TINY, build, random_frame

FRAMES = [random_frame(seed, 8 + 2 * seed, virial=9) for seed in range(4)]
LOSS = atomistic.EnerLoss(start_pref_v=1, limit_pref_v=1)


def loss_and_gradients(built, frames):
    loss = built.loss(built.batch(frames))
    return built.gradients(loss) | {"loss": loss.detach()}


@pytest.mark.parametrize(
    ("options", "tabulate"),
    [
        ({}, False),
        ({"neuron": [2, 2, 4, 5], "resnet_dt": True, "type_one_side": True, "env_protection": 0.1}, False),
        ({"neuron": [3, 3], "exclude_types": [[0, 1]], "atom_exclude_types": ["C"]}, False),
        ({"tabulate": True}, True),
    ],
)
def test_shortcuts_give_the_plain_derivatives(options, tabulate):
    built = build(FRAMES, LOSS, TINY | options, dtype=torch.float32)
    model = built.model.double()
    model.descriptor.table.knots_in_use = 128 if tabulate else 0
    graph = built.batch([*FRAMES[:2], random_frame(9, 2)]).graph.expand(model.descriptor.environment.mean)

    def derivatives(shortcuts):
        vectors = graph.vectors.detach().requires_grad_()
        energies = model.atomic_outputs(graph, vectors, shortcuts)
        (gradient,) = torch.autograd.grad(energies.sum(), vectors, create_graph=True)
        return energies, gradient, built.gradients(energies.square().sum() + 100 * gradient.sin().sum())

    # The table's coefficients keep the rounding of float32, in both forms alike.
    torch.testing.assert_close(derivatives(True), derivatives(False), rtol=1e-9, atol=1e-11)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    distributed.destroy_process_group()


@pytest.mark.slow
def test_compiled_sharded_training_equals_eager_on_frames_of_any_size(one_rank, monkeypatch, caplog):
    # The same traced graphs, run without generating C++, which would take minutes.
    monkeypatch.setattr(
        compiled, "compile_fx", lambda *given, **_: torch._dynamo.lookup_backend("aot_eager")(*given)
    )
    small = TINY | {"neuron": [4], "type_one_side": True, "fitting": {"neuron": [5]}}
    ours, eager = build(FRAMES, LOSS, small), build(FRAMES, LOSS, small)
    ours.model.compile()
    fully_shard(ours.model, mesh=one_rank, reshard_after_forward=True)
    optimizers = [torch.optim.SGD(built.model.parameters(), 1e-4) for built in (ours, eager)]
    for frames in (FRAMES[:1], FRAMES[1:2], FRAMES[1:], FRAMES[3:]):
        found, expected = (loss_and_gradients(built, frames) for built in (ours, eager))
        found = {name: local(values) for name, values in found.items()}
        torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-10)
        for optimizer in optimizers:
            optimizer.step()
    with torch.profiler.profile() as profile:
        loss_and_gradients(ours, FRAMES[:2])
    assert "CompiledFunctionBackward" in {event.name for event in profile.events()}
    assert ours.model.compiled.num_graphs == 1
    assert "eagerly" not in caplog.text


@pytest.mark.slow
def test_a_wrong_graph_is_noticed_and_training_goes_on_eagerly(monkeypatch, caplog):
    def without_force_training(traced, inputs, **options):
        """Right outputs and wrong gradients: the fault that nothing else would show."""
        return lambda *given: [out.detach() + 0 * out if len(out) == 3 else out for out in traced(*given)]

    monkeypatch.setattr(compiled, "compile_fx", without_force_training)
    ours, eager = build(FRAMES, LOSS), build(FRAMES, LOSS)
    ours.model.compile()
    for frames in (FRAMES[:1], FRAMES[1:]):
        found, expected = (loss_and_gradients(built, frames) for built in (ours, eager))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert caplog.text.count("differs from eager in the gradient of") == 1


def test_validation_hessians_and_copies_stay_eager(caplog):
    ours, eager = build(FRAMES, LOSS), build(FRAMES, LOSS)
    ours.model.compile()
    batch = ours.batch(FRAMES[:1])
    assert ours.scores(batch) == eager.scores(batch)
    found, expected = (built.model(batch.graph, ("hessian",))["hessian"] for built in (ours, eager))
    assert torch.equal(found, expected)
    assert "Hessians run eagerly" in caplog.text
    assert torch.equal(copy.deepcopy(ours.model)(batch.graph)["force"], eager.model(batch.graph)["force"])
    assert ours.model.compiled.num_graphs == 0
