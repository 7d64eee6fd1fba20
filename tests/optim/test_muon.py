import json

import numpy as np
import pytest
import torch

from runner import InputError
from runner.optim import AdaMuon, HybridMuon
from runner.optim.newton_schulz import (
    POLAR_EXPRESS,
    QUINTIC,
    iterate_entrywise,
    iterate_gram,
    iterate_plain,
    orthogonalise,
)
from tests.support.folders import REFERENCE

FOLDER = REFERENCE / "optimizers"
CASES = json.loads((FOLDER / "cases.json").read_text())
CLASSES = {"adamuon": AdaMuon, "hybrid_muon": HybridMuon}
ALL_CASES = [(kind, case) for kind in CLASSES for case in CASES[kind]]


def errors(kind, case, dtype, against):
    """By parameter: the worst distance from the reference, over the reference's distance from the start."""
    inputs, expected = np.load(FOLDER / "muon_inputs.npz"), np.load(FOLDER / f"{kind}.npz")
    weights = {
        name: torch.tensor(inputs[f"init/{name}"], dtype=dtype) for name in CASES["muon"]["parameters"]
    }
    optimizer = CLASSES[kind](list(weights.items()), **CASES[kind][case])
    worst = dict.fromkeys(weights, 0.0)
    for step, rate in enumerate(inputs["lr"]):
        for name, weight in weights.items():
            has_gradient = inputs[f"has_grad/{name}"][step]
            weight.grad = torch.tensor(inputs[f"grad/{name}"][step], dtype=dtype) if has_gradient else None
        optimizer.param_groups[0]["lr"] = float(rate)
        optimizer.step()
        for name, weight in weights.items():
            reference = expected[f"{case}/{against}/{name}"][step]
            moved = max(np.linalg.norm(reference - inputs[f"init/{name}"]), 1e-6)
            worst[name] = max(worst[name], np.linalg.norm(weight.numpy() - reference) / moved)
    return worst, optimizer.routes()


@pytest.mark.reference
@pytest.mark.parametrize(("kind", "case"), ALL_CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
def test_matches_the_exact_reference(kind, case, dtype, tolerance):
    assert max(errors(kind, case, dtype, "exact")[0].values()) < tolerance


@pytest.mark.reference
@pytest.mark.parametrize(("kind", "case"), ALL_CASES)
def test_stays_near_the_peer_in_half_precision(kind, case):
    worst, routes = errors(kind, case, torch.float32, "peer")
    for name, error in worst.items():
        assert error < (
            2e-5 if isinstance(routes[name], str) else {"adamuon": 0.3, "hybrid_muon": 0.04}[kind]
        )


@pytest.mark.reference
@pytest.mark.parametrize("mode", CASES["muon"]["routes"])
def test_routes_match(mode):
    weights = [(name, torch.zeros(shape)) for name, shape in CASES["muon"]["parameters"].items()]
    assert (
        json.loads(json.dumps(HybridMuon(weights, muon_mode=mode).routes())) == CASES["muon"]["routes"][mode]
    )


def test_patterns_route_ahead_of_the_rules():
    weights = [
        ("embed.weight", torch.zeros(5, 4)),
        ("conv.weight", torch.zeros(6, 4, 3, 3)),
        ("b", torch.zeros(2)),
    ]
    routes = HybridMuon(weights, routes={"embed": "adamw", "conv.*": "muon"}).routes()
    assert routes == {"embed.weight": "adamw", "conv.weight": (1, 6, 36), "b": "adam"}
    with pytest.raises(InputError, match="'embedding' matches nothing"):
        HybridMuon(weights, routes={"embedding": "adam"}).routes()
    with pytest.raises(InputError, match="no matrix"):
        AdaMuon(weights, routes={"b": "muon"})


@pytest.mark.parametrize("iteration", [QUINTIC, POLAR_EXPRESS])
def test_the_faster_forms_equal_the_plain_iteration(iteration):
    wide = torch.randn(2, 64, 200, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    wide /= torch.linalg.matrix_norm(wide, keepdim=True)
    plain = iterate_plain(wide, iteration.steps)
    torch.testing.assert_close(iterate_gram(wide, iteration.steps), plain, atol=1e-11, rtol=0)
    tiny = wide[0, :, :12].reshape(-1, 3, 4)
    torch.testing.assert_close(iterate_entrywise(tiny, iteration.steps), iterate_plain(tiny, iteration.steps))
    (half,) = orthogonalise([wide.float()], [iteration], half=True)
    assert (half - plain).norm() / plain.norm() < 0.05
