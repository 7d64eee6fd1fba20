"""The layers that encoder, backbone and decoder share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

RESERVED_KEYS = frozenset(dir(nn.ParameterDict())) | frozenset(dir(nn.ModuleDict()))


def key_of(name: str) -> str:
    """Escapes a variable's or source's name for a `ModuleDict`, which allows no dots or attribute names."""
    key = name.replace("%", "%25").replace(".", "%2E")
    return f"{key}%" if key in RESERVED_KEYS else key


def linear(inputs: int, outputs: int, bias: bool = True, std: float = 0.02) -> nn.Linear:
    """Returns a linear layer with normally distributed weights and a zero bias."""
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=std)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def condition_mlp(width: int) -> nn.Sequential:
    """Returns the small MLP that turns an embedding into the condition of an `AdaLN`."""
    return nn.Sequential(linear(width, width), nn.SiLU(), linear(width, width))


def attend(queries: Tensor, keys: Tensor, values: Tensor, num_heads: int, dropout: float) -> Tensor:
    """Attends over the first axis, mapping (Q, N or 1, D), (S, N, D), (S, N, D) to (Q, N, D).

    The sequences are a few variables or levels and N is every column of a batch: a shape at which the fused
    kernels are slow, or exceed their limit on the batch.
    """
    queries, keys, values = (x.unflatten(-1, (num_heads, -1)) for x in (queries, keys, values))
    logits = torch.einsum("qnhd,snhd->qsnh", queries * queries.shape[-1] ** -0.5, keys)
    weights = functional.dropout(logits.softmax(1), dropout)
    return torch.einsum("qsnh,snhd->qnhd", weights, values).flatten(-2)


class MLP(nn.Module):
    """Two linear layers with a GELU between them, and a hidden width of `ratio` times the outer one."""

    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        self.net = nn.Sequential(
            linear(width, int(width * ratio)), nn.GELU(), linear(int(width * ratio), width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)


class AdaLN(nn.Module):
    """A layer norm whose scale and shift come from a condition. With `std` 0, its output starts at 0."""

    def __init__(self, width: int, condition_width: int, scale_bias: float = 0, std: float = 0) -> None:
        super().__init__()
        self.scale_bias = scale_bias
        self.ln_modulation = nn.Sequential(nn.SiLU(), linear(condition_width, 2 * width, std=std))

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale = self.ln_modulation(condition).chunk(2, -1)
        scale = scale + self.scale_bias if self.scale_bias else scale
        if condition.ndim == 1:
            # One condition for all tokens is an ordinary affine norm, which runs as a single kernel.
            return functional.layer_norm(x, x.shape[-1:], scale, shift)
        return torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:]), scale)


class CrossAttention(nn.Module):
    """Attention from queries (Q, N or 1, D) to a context (S, N, D), within each of N columns."""

    def __init__(self, width: int, num_heads: int, head_size: int, qk_norm: bool, dropout: float) -> None:
        super().__init__()
        inner = num_heads * head_size
        self.num_heads, self.dropout = num_heads, dropout
        self.to_q = linear(width, inner, bias=False)
        self.to_kv = linear(width, 2 * inner, bias=False)
        self.to_out = linear(inner, width, bias=False)
        self.ln_q = nn.LayerNorm(inner) if qk_norm else nn.Identity()
        self.ln_k = nn.LayerNorm(inner) if qk_norm else nn.Identity()

    def forward(self, queries: Tensor, context: Tensor) -> Tensor:
        keys, values = self.to_kv(context).chunk(2, -1)
        dropout = self.dropout if self.training else 0.0
        return self.to_out(
            attend(self.ln_q(self.to_q(queries)), self.ln_k(keys), values, self.num_heads, dropout)
        )


class Perceiver(nn.Module):
    """A block in which the same few queries attend to the context of every column (Jaegle et al., 2021)."""

    def __init__(self, width: int, attention: CrossAttention, mlp_ratio: float) -> None:
        super().__init__()
        parts = nn.ModuleList([attention, MLP(width, mlp_ratio), nn.LayerNorm(width), nn.LayerNorm(width)])
        self.layers = nn.ModuleList([parts])

    def forward(self, queries: Tensor, context: Tensor) -> Tensor:
        """Maps queries (Q, D) and a context (S, N, D) to (Q, N, D)."""
        attention, mlp, first_norm, second_norm = self.layers[0].children()
        x = queries[:, None] + first_norm(attention(queries[:, None], context))
        return x + second_norm(mlp(x))
