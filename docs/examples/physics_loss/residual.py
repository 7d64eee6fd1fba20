"""A loss that knows Darcy's equation, −∇·(a∇u) = 1, and so needs no solution."""

from torch import Tensor


def darcy_residual(prediction: Tensor, target: Tensor, input: Tensor, pos: Tensor) -> Tensor:
    """(samples,) from (samples, x, y, channels) fields in physical units. `input` is the coefficient a."""
    u, a, spacing = prediction[..., 0], input[..., 0], pos[:, 1:2, :1, 0] - pos[:, :1, :1, 0]
    divergence = 0
    for axis in (1, 2):
        flux = a.unfold(axis, 2, 1).mean(-1) * u.diff(dim=axis) / spacing
        divergence = divergence + (flux.diff(dim=axis) / spacing).narrow(3 - axis, 1, u.shape[3 - axis] - 2)
    edges = sum(side.square().mean(1) for side in (u[:, 0], u[:, -1], u[:, :, 0], u[:, :, -1]))
    # The weight makes an error at the edge count about as much as the residual that it would cause inside.
    return (divergence + 1).square().mean((1, 2)) + 1e5 * edges
