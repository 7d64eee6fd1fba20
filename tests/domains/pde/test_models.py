import json

import numpy as np
import pytest
import torch

from runner.contracts import OptionError
from runner.domains.pde import FNO, MSE, RelativeL2, Transolver, winograd
from runner.domains.pde.fno import FourierLayer
from tests.support.folders import REFERENCE

SMALL = {"functional_dim": 1, "out_dim": 2, "n_layers": 2, "n_hidden": 8, "n_head": 2, "slice_num": 3}


@pytest.fixture(autouse=True)
def float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.reference
@pytest.mark.parametrize("path", sorted((REFERENCE / "transolver").glob("*.npz")), ids=lambda path: path.stem)
def test_transolver_matches_the_reference(path):
    file = np.load(path)
    case = {key: torch.tensor(file[key]) for key in file if key != "config"}
    model = Transolver(**json.loads(str(file["config"])))
    model.load_state_dict({key[2:]: value for key, value in case.items() if key.startswith("w/")})
    ours = {}
    model.lift.register_forward_hook(lambda _, __, output: ours.update(lift_output=output))
    model.blocks[0].attn.register_forward_hook(lambda _, __, output: ours.update(attn0_output=output))
    ours["output"] = model(case["fx"], case.get("pos"), case.get("time"), noise=case.get("uniform"))
    ours["loss"] = RelativeL2()(ours["output"], case["target"]).mean()
    ours["loss"].backward()
    ours["grad_norm"] = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    ours["grad_temperature"] = torch.stack([block.attn.temperature.grad for block in model.blocks])
    torch.testing.assert_close(ours, {key: case[key] for key in ours}, atol=1e-12, rtol=1e-12)


@pytest.mark.parametrize("options", [{}, {"plus": True}, {"unified_pos": True, "ref": 3}])
def test_padding_changes_nothing_on_a_mesh(options):
    model = Transolver(embedding_dim=2, **SMALL, **options)
    fx, pos = torch.randn(2, 9, 1), torch.rand(2, 9, 2)
    together = model(fx, pos, mask=torch.arange(9) < torch.tensor([[9], [5]]), noise=[1, 2])
    torch.testing.assert_close(together[1:, :5], model(fx[1:, :5], pos[1:, :5], noise=[2]))


def test_a_grid_may_come_whole_or_flat_with_positions_column_first():
    model, fx = Transolver(structured_shape=[3, 4], **SMALL), torch.randn(2, 3, 4, 1)
    pos = torch.tensor([[j / 3, i / 2] for i in range(3) for j in range(4)]).expand(2, -1, -1)
    torch.testing.assert_close(model(fx).flatten(1, 2), model(fx.flatten(1, 2), pos))
    assert model(torch.randn(1, 7, 5, 1)).shape == (1, 7, 5, 2)


@pytest.mark.parametrize("grid", [(8, 8), (5, 11)])
def test_winograd_equals_the_plain_convolution(grid):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, *grid, 3), (4, 3, 3, 3), (4,))]
    plain = torch.nn.functional.conv2d(inputs[0].movedim(-1, 1), *inputs[1:], padding=1).movedim(1, -1)
    results = [(y, torch.autograd.grad(y.sin().sum(), inputs)) for y in (winograd.convolve(*inputs), plain)]
    torch.testing.assert_close(*results, atol=1e-11, rtol=0)


def test_transolver_plus_repeats_in_evaluation_only():
    model = Transolver(grid_axes=3, plus=True, unified_pos=True, ref=2, **SMALL)
    fx = torch.randn(1, 3, 4, 2, 1)
    assert not torch.equal(model(fx), model(fx))
    assert torch.equal(model.eval()(fx), model(fx))


@pytest.mark.parametrize("grid", [(8, 8), (7, 9)])
def test_the_fourier_layer_equals_its_definition(grid):
    layer, v = FourierLayer(width=3, modes=2, num_axes=2), torch.randn(2, *grid, 3)
    spectrum = torch.fft.rfft2(v, dim=(1, 2))
    kept = torch.zeros_like(spectrum)
    for place, k1 in enumerate([0, 1, -2, -1]):
        for k2 in range(2):
            kept[:, k1, k2] = spectrum[:, k1, k2] @ torch.complex(*layer.spectral[place, k2])
    torch.testing.assert_close(layer(v), layer.pointwise(v) + torch.fft.irfft2(kept, s=grid, dim=(1, 2)))


@pytest.mark.parametrize("grid", [(8,), (9,), (8, 8), (9, 8), (8, 9), (8, 9, 8)])
def test_the_most_modes_pass_every_frequency_once(grid):
    layer, v = FourierLayer(width=3, modes=5, num_axes=len(grid)), torch.randn(2, *grid, 3)
    with torch.no_grad():
        layer.spectral.zero_()[..., 0, :, :] = torch.eye(3)
    torch.testing.assert_close(layer(v), layer.pointwise(v) + v)


def test_the_nyquist_frequency_equals_its_definition():
    layer, v = FourierLayer(width=3, modes=5, num_axes=1), torch.randn(2, 8, 3)
    spectrum = torch.einsum(
        "bki,kio->bko", torch.fft.rfft(v, dim=1), torch.complex(*layer.spectral.unbind(1))
    )
    torch.testing.assert_close(layer(v), layer.pointwise(v) + torch.fft.irfft(spectrum, dim=1))
    # Muon and Adam would blow a gradient of mere rounding errors up to a full step.
    layer(v).square().sum().backward()
    assert not layer.spectral.grad[-1, 1].any()


def test_fno_refuses_more_modes_than_the_grid_has():
    sizes, field = {"functional_dim": 1, "out_dim": 1, "grid_axes": 2, "padding": 0}, torch.randn(1, 8, 12, 1)
    assert FNO(modes=5, **sizes)(field).shape == field.shape
    with pytest.raises(OptionError, match="8 x 12 has room for at most 5"):
        FNO(modes=6, **sizes)(field)


@pytest.mark.parametrize("grid", [(9,), (9, 6), (5, 4, 6)])
def test_fno_keeps_the_grid(grid):
    model = FNO(functional_dim=2, out_dim=3, grid_axes=len(grid), modes=2, width=4)
    assert model(torch.randn(2, *grid, 2)).shape == (2, *grid, 3)


def test_the_losses_equal_their_definitions():
    prediction, target = torch.randn(2, 1, 5, 6, 1).numpy()

    def relative(ours, true):
        return np.linalg.norm(ours - true) / np.linalg.norm(true)

    ringed, padded = np.pad(prediction[0, 1:-1, 1:-1, 0], 2), np.pad(target[0, ..., 0], 1)
    rows = relative(ringed[2:, 1:-1] - ringed[:-2, 1:-1], padded[2:, 1:-1] - padded[:-2, 1:-1])
    columns = relative(ringed[1:-1, 2:] - ringed[1:-1, :-2], padded[1:-1, 2:] - padded[1:-1, :-2])
    pair = torch.tensor(prediction), torch.tensor(target)
    with_gradient = RelativeL2(gradient_weight=0.1, zero_boundary=True)(*pair)
    assert with_gradient.item() == pytest.approx(relative(prediction, target) + 0.1 * (rows + columns))
    assert MSE()(*pair).item() == pytest.approx(np.mean((prediction - target) ** 2))


def test_the_temperature_learns_from_its_first_value():
    model = Transolver(functional_dim=1, out_dim=1, grid_axes=1, n_layers=1, n_hidden=8, n_head=2)
    model(torch.randn(2, 5, 1)).square().sum().backward()
    assert model.blocks[0].attn.temperature.grad.all()
