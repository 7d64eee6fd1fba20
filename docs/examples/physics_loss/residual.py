"""A physics-informed loss for Darcy's equation, −∇·(a∇u) = 1, with u = 0 on the boundary."""

from torch import Tensor


def darcy_residual(prediction: Tensor, target: Tensor, input: Tensor, pos: Tensor) -> Tensor:
    """Returns each sample's mean squared residual, plus a penalty on its boundary values.

    All arguments have the shape (samples, x, y, channels), and are in physical units. `prediction` is u,
    `input` is the coefficient a, and `pos` holds the coordinates. The true solution, `target`, is not used.
    """
    u, a, spacing = prediction[..., 0], input[..., 0], pos[:, 1:2, :1, 0] - pos[:, :1, :1, 0]
    divergence = 0
    for axis in (1, 2):
        # The flux lies between two points. Its divergence is kept only at the interior points.
        flux = a.unfold(axis, 2, 1).mean(-1) * u.diff(dim=axis) / spacing
        divergence = divergence + (flux.diff(dim=axis) / spacing).narrow(3 - axis, 1, u.shape[3 - axis] - 2)
    edges = sum(side.square().mean(1) for side in (u[:, 0], u[:, -1], u[:, :, 0], u[:, :, -1]))
    # With this weight, a boundary error counts about as much as the residual that it causes in the interior.
    return (divergence + 1).square().mean((1, 2)) + 1e5 * edges
