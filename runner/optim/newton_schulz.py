"""Pushes the singular values of matrices towards 1 with a few polynomial steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Step = tuple[float, float, float]
"""(a, b, c): a singular value s becomes a·s + b·s³ + c·s⁵."""

_SMALL_SIDE, _SMALL_COUNT = 64, 8192
"""Up to these, a stack's products take an accelerator about as long as their launches."""


@dataclass(frozen=True)
class Iteration:
    steps: tuple[Step, ...]
    half_dtype: torch.dtype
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
POLISHED = Iteration((_QUINTIC,) * 8 + ((2.0, -1.5, 0.5),) * 2, torch.bfloat16, norm_floor=1e-7)
POLAR_EXPRESS = Iteration(
    tuple((a / 1.05, b / 1.05**3, c / 1.05**5) for a, b, c in _POLAR_EXPRESS), torch.float16, norm_offset=1e-7
)


def iterate_plain(wide: Tensor, steps: Sequence[Step]) -> Tensor:
    """X ← aX + (bR + cR²)X with R = XXᵀ, on (matrices, short side, long side)."""
    for a, b, c in steps:
        gram = wide @ wide.mT
        wide = torch.baddbmm(wide, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), wide, beta=a)
    return wide


def iterate_gram(wide: Tensor, steps: Sequence[Step]) -> Tensor:
    """The same result from products of the short side. R is rebuilt after two steps, for accuracy."""
    for leg in (steps[:2], steps[2:]):
        gram, product = wide @ wide.mT, None
        for index, (a, b, c) in enumerate(leg):
            factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            factor.diagonal(dim1=1, dim2=2).add_(a)
            product = factor if product is None else factor @ product
            if index + 1 < len(leg):
                gram = factor @ gram @ factor
        assert product is not None
        wide = product @ wide
    return wide


def iterate_entrywise(wide: Tensor, steps: Sequence[Step]) -> Tensor:
    """The same for many tiny matrices, such as 3 x 3 kernels, with their index as the vectorised axis."""

    def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        for column, row in zip(left.unbind(1), right, strict=True):
            total.addcmul_(column[:, None], row)
        return total

    x = wide.permute(1, 2, 0).contiguous()
    for a, b, c in steps:
        gram = add_product(x.new_zeros(len(x), len(x), len(wide)), x, x.transpose(0, 1))
        x = add_product(a * x, add_product(b * gram, gram, c * gram), x)
    return x.permute(2, 0, 1)


def orthogonalise(stacks: Sequence[Tensor], iterations: Sequence[Iteration], half: bool) -> list[Tensor]:
    """Applies to each (matrices, m, n) stack its iteration. Stacks of one shape share their products.

    On an accelerator small ones do so whatever their shapes, padded with zeros, which stay zeros.
    """
    wides = [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]
    batches = defaultdict(list)
    for index, (wide, iteration) in enumerate(zip(wides, iterations, strict=True)):
        is_small = not wide.is_cpu and wide.shape[2] <= _SMALL_SIDE and len(wide) <= _SMALL_COUNT
        batches[None if is_small else wide.shape[1:], wide.dtype, iteration].append(index)
    results = list(stacks)
    for (_, dtype, iteration), members in batches.items():
        short, long = (max(wides[index].shape[axis] for index in members) for axis in (1, 2))
        batch = torch.cat([_padded(wides[index], short, long) for index in members])
        norm = torch.linalg.matrix_norm(batch, keepdim=True)
        batch /= norm.clamp_min(iteration.norm_floor) + iteration.norm_offset
        # The Gram form squares the condition number, which half precision cannot afford.
        use_gram = not half and len(iteration.steps) == 5 and short >= 64 and long >= 2 * short
        is_tiny = batch.is_cpu and not half and long <= 4 and len(batch) >= 256
        iterate = iterate_gram if use_gram else iterate_entrywise if is_tiny else iterate_plain
        batch = iterate(batch.to(iteration.half_dtype if half else dtype), iteration.steps).to(dtype)
        for index, part in zip(members, batch.split([len(wides[i]) for i in members]), strict=True):
            wide = part[:, : wides[index].shape[1], : wides[index].shape[2]]
            results[index] = wide.mT if stacks[index].shape[1] > stacks[index].shape[2] else wide
    return results


def _padded(wide: Tensor, short: int, long: int) -> Tensor:
    padding = (0, long - wide.shape[2], 0, short - wide.shape[1])
    return functional.pad(wide, padding) if any(padding) else wide
