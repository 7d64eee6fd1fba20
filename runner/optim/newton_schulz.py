"""The Newton-Schulz iteration, with which Muon orthogonalises its updates.

A few polynomial steps push all singular values of a matrix towards 1, and leave its singular vectors alone.
They need only matrix products. All functions work on stacks of shape (matrices, rows, columns). A `wide`
stack has no more rows than columns.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Step = tuple[float, float, float]
"""The coefficients (a, b, c) of one step, which turns a singular value s into a·s + b·s³ + c·s⁵."""

_SMALL_SIDE, _SMALL_COUNT = 64, 8192
"""Up to this side length and number of matrices, a product takes a GPU about as long as its launch."""


@dataclass(frozen=True)
class Iteration:
    """A sequence of steps. A matrix is first divided by max(Frobenius norm, `norm_floor`) + `norm_offset`."""

    steps: tuple[Step, ...]
    half_dtype: torch.dtype
    """The dtype in which the steps run if half precision is asked for."""
    norm_floor: float = 0.0
    norm_offset: float = 0.0


_QUINTIC = (3.4445, -4.7750, 2.0315)
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
)
QUINTIC = Iteration((_QUINTIC,) * 5, torch.bfloat16, norm_floor=1e-8)
"""The five steps of the original Muon. They are fast, and leave the singular values only near 1."""
POLISHED = Iteration((_QUINTIC,) * 8 + ((2.0, -1.5, 0.5),) * 2, torch.bfloat16, norm_floor=1e-7)
"""Eight of those steps, and then two that converge to 1."""
POLAR_EXPRESS = Iteration(
    tuple((a / 1.05, b / 1.05**3, c / 1.05**5) for a, b, c in _POLAR_EXPRESS), torch.float16, norm_offset=1e-7
)
"""The five steps of Polar Express, each with its own coefficients, and a safety factor of 1.05."""


def iterate_plain(wide: Tensor, steps: Sequence[Step]) -> Tensor:
    """Applies X ← aX + (bR + cR²)X for each step, where R = XXᵀ is the Gram matrix."""
    for a, b, c in steps:
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide


def iterate_gram(wide: Tensor, steps: Sequence[Step]) -> Tensor:
    """Computes `iterate_plain` mostly on the (rows, rows) Gram matrix, which is faster for many columns.

    Rounding errors grow in that matrix, so it is recomputed from X after the first two steps.
    """
    for phase in (steps[:2], steps[2:]):
        gram = wide @ wide.mT
        product = None
        for index, (a, b, c) in enumerate(phase):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor if product is None else factor @ product
            if index + 1 < len(phase):
                gram = factor @ gram @ factor
        assert product is not None
        wide = product @ wide
    return wide


def iterate_entrywise(wide: Tensor, steps: Sequence[Step]) -> Tensor:
    """Computes `iterate_plain` for many tiny matrices, such as 3 x 3 kernels, vectorised across them."""

    def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        for column, row in zip(left.unbind(1), right, strict=True):
            total.addcmul_(column[:, None], row)
        return total

    x = wide.permute(1, 2, 0).contiguous()  # (rows, columns, matrices)
    for a, b, c in steps:
        gram = add_product(x.new_zeros(len(x), len(x), len(wide)), x, x.transpose(0, 1))
        x = add_product(a * x, add_product(b * gram, gram, c * gram), x)
    return x.permute(2, 0, 1)


def _fastest_form(wide: Tensor, num_steps: int, half: bool) -> Callable[[Tensor, Sequence[Step]], Tensor]:
    count, rows, columns = wide.shape
    if half:  # The Gram form squares the condition number, which half precision cannot afford.
        return iterate_plain
    if num_steps == 5 and rows >= 64 and columns >= 2 * rows:
        return iterate_gram
    if wide.is_cpu and columns <= 4 and count >= 256:
        return iterate_entrywise
    return iterate_plain


def orthogonalise(stacks: Sequence[Tensor], iterations: Sequence[Iteration], half: bool) -> list[Tensor]:
    """Applies to each stack its iteration, in half precision if `half` is set. Shapes and dtypes are kept.

    Matrices of the same shape are iterated as one batch. On an accelerator, so are all small ones: they are
    padded to a common shape with zeros, which stay zeros.
    """
    wides = [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]
    batches = defaultdict(list)
    for index, (wide, iteration) in enumerate(zip(wides, iterations, strict=True)):
        is_small = not wide.is_cpu and wide.shape[2] <= _SMALL_SIDE and len(wide) <= _SMALL_COUNT
        batches[None if is_small else wide.shape[1:], wide.dtype, iteration].append(index)
    results = list(stacks)
    for (_, dtype, iteration), members in batches.items():
        rows, columns = (max(wides[index].shape[axis] for index in members) for axis in (1, 2))
        batch = torch.cat([_padded(wides[index], rows, columns) for index in members])
        norm = torch.linalg.matrix_norm(batch, keepdim=True)
        batch /= norm.clamp_min(iteration.norm_floor) + iteration.norm_offset
        iterate = _fastest_form(batch, len(iteration.steps), half)
        batch = iterate(batch.to(iteration.half_dtype if half else dtype), iteration.steps).to(dtype)
        for index, part in zip(members, batch.split([len(wides[i]) for i in members]), strict=True):
            wide = part[:, : wides[index].shape[1], : wides[index].shape[2]]
            results[index] = wide.mT if stacks[index].shape[1] > stacks[index].shape[2] else wide
    return results


def _padded(wide: Tensor, rows: int, columns: int) -> Tensor:
    padding = (0, columns - wide.shape[2], 0, rows - wide.shape[1])
    return functional.pad(wide, padding) if any(padding) else wide
