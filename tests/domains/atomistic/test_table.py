"""The embedding table against the exact nets."""

import pytest
import torch

from runner.base.errors import InputError
from runner.domains import atomistic
from tests.domains.atomistic.harness import TINY, build, from_recipe, random_frame

FRAMES = [random_frame(seed, 9 + seed, spin=(9 + seed, 3), virial=9) for seed in range(3)]


def tabulated(dtype=torch.float32, **options):
    loss = atomistic.EnerLoss(start_pref_v=1, limit_pref_v=1)
    return build(FRAMES, loss, TINY | {"tabulate": True} | options, dtype=dtype)


def error_of(model, graph):
    exact, approximate = (model(graph._replace(for_training=flag))["force"] for flag in (False, True))
    return ((approximate - exact).norm() / exact.norm()).item()


def sharpen(model, factor):
    for nets in model.descriptor.nets:
        for net in nets:
            net[0].weight.data *= factor


@pytest.mark.parametrize(
    "options",
    [
        {},
        {
            "type_one_side": True,
            "env_protection": 0.1,
            "exclude_types": [[0, 1]],
            "atom_exclude_types": ["C"],
        },
        {"spin": {"use_spin": [True, False, False]}},
        {"short_range": {"zbl": True, "sw_rmax": 1.6}},
    ],
)
def test_forces_and_gradients_match_the_exact_nets(options):
    built, exact = tabulated(**options), tabulated(**options, tabulate=False)
    built.task.inspect(built.model, lambda graph: graph)
    batch = built.batch(FRAMES)
    assert 0 < error_of(built.model, batch.graph) < 1e-3
    ours, theirs = (
        torch.cat([g.flatten() for g in b.gradients(b.loss(batch)).values()]) for b in (built, exact)
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_a_sharper_net_gets_more_knots_and_a_restored_model_keeps_them():
    built = tabulated()
    graph = built.batch(FRAMES).graph
    before = built.task.inspect(built.model, lambda graph: graph)
    sharpen(built.model, 50)
    assert error_of(built.model, graph) > 1e-3
    after = built.task.inspect(built.model, lambda graph: graph)
    assert after["table_knots"] > before["table_knots"]
    assert 0 < error_of(built.model, graph) < 1e-3

    restored = from_recipe(built.recipe, torch.float32)
    restored(graph)
    restored.load_state_dict(built.model.state_dict())
    assert torch.equal(restored(graph)["force"], built.model(graph)["force"])


def test_a_net_that_no_table_fits_trains_exactly():
    built = tabulated()
    sharpen(built.model, 1000)
    check = built.task.inspect(built.model, lambda graph: graph)
    assert check["table_error_before"] > 1e-3
    assert check["table_error"] == check["table_knots"] == 0
    assert error_of(built.model, built.batch(FRAMES).graph) == 0


def test_float64_validation_and_closer_pairs_use_the_exact_nets():
    double = tabulated(torch.float64)
    assert error_of(double.model, double.batch(FRAMES).graph) == 0
    built, exact = tabulated(), tabulated(tabulate=False)
    batch = built.batch(FRAMES, training=False)
    assert built.scores(batch) == exact.scores(batch)
    squeezed = random_frame(0, spin=(7, 3))
    squeezed.arrays["coord"][1] = squeezed.arrays["coord"][0] + 0.2
    assert error_of(built.model, built.batch([squeezed]).graph) == 0


def test_asking_for_a_table_that_cannot_serve_is_refused():
    with pytest.raises(InputError, match=r"model\.tabulate.*noisy"):
        build(FRAMES, atomistic.DenoiseLoss(), TINY | {"tabulate": True})
