"""The 3-D Swin U-Net (Bodnar et al., 2025). Tokens are (B, K, h, w, D) throughout."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.domains.precision import full_precision
from runner.domains.weather.model import encodings
from runner.domains.weather.model.layers import AdaLN, condition_mlp, linear
from runner.domains.weather.model.windows import AttentionWindows, plan_windows
from runner.domains.weather.options import ESFMOptions

LORA_RANK = 8


class LoRA(nn.Module):
    """A low-rank addition to a linear layer. It starts at 0, and its tensors have Aurora's names."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lora_A = nn.Parameter(torch.randn(LORA_RANK, inputs) * inputs**-0.5)
        self.lora_B = nn.Parameter(torch.zeros(outputs, LORA_RANK))

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.lora_A.T @ self.lora_B.T


class LoRABySteps(nn.Module):
    """One LoRA for each of the first steps of a roll-out."""

    def __init__(self, inputs: int, outputs: int, steps: int) -> None:
        super().__init__()
        self.loras = nn.ModuleList(LoRA(inputs, outputs) for _ in range(steps))

    def forward(self, x: Tensor, step: int) -> Tensor:
        return self.loras[step](x)


class WindowAttention(nn.Module):
    """Self-attention among the tokens of each window."""

    def __init__(self, width: int, num_heads: int, options: ESFMOptions) -> None:
        super().__init__()
        self.head_size, self.dropout = width // num_heads, options.attention_dropout
        self.qkv, self.proj = linear(width, 3 * width), linear(width, width)
        self.q_norm = nn.LayerNorm(self.head_size) if options.add_qk_norm_to_swin3d else nn.Identity()
        self.k_norm = nn.LayerNorm(self.head_size) if options.add_qk_norm_to_swin3d else nn.Identity()
        self.lora_steps = options.lora_steps
        if self.lora_steps:
            self.lora_qkv = LoRABySteps(width, 3 * width, self.lora_steps)
            self.lora_proj = LoRABySteps(width, width, self.lora_steps)

    def _project(self, name: str, x: Tensor, step: int) -> Tensor:
        projected = getattr(self, name)(x)
        return projected + getattr(self, f"lora_{name}")(x, step) if step < self.lora_steps else projected

    def forward(self, tokens: Tensor, windows: AttentionWindows, step: int) -> Tensor:
        """Maps (B, tokens, D) to the same shape. `step` is the index of the roll-out's step."""
        projected = self._project("qkv", windows.cut(tokens), step).unflatten(-1, (3, -1, self.head_size))
        queries, keys, values = (part.transpose(1, 2) for part in projected.unbind(2))
        mask = (
            None if windows.mask is None else windows.mask.expand(len(tokens), -1, -1, -1, -1).flatten(0, 1)
        )
        mixed = functional.scaled_dot_product_attention(
            self.q_norm(queries), self.k_norm(keys), values, mask, self.dropout if self.training else 0.0
        )
        return self._project("proj", windows.join(mixed.transpose(1, 2).flatten(2)), step)


class FeedForward(nn.Module):
    """The MLP of a Swin block."""

    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        self.fc1, self.fc2 = linear(width, int(width * ratio)), linear(int(width * ratio), width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(functional.gelu(self.fc1(x)))


class SwinBlock(nn.Module):
    """A Swin block that normalises after each branch.

    The scale starts at 0, so a new block is the identity.
    """

    def __init__(self, width: int, num_heads: int, shifted: bool, drop: float, options: ESFMOptions) -> None:
        super().__init__()
        self.window, self.is_shifted, self.drop = tuple(options.window_size), shifted, drop
        self.mask_logit = options.window_mask_logit
        self.attn, self.norm1 = WindowAttention(width, num_heads, options), AdaLN(width, options.embed_dim)
        self.mlp, self.norm2 = FeedForward(width, options.mlp_ratio), AdaLN(width, options.embed_dim)

    def forward(self, x: Tensor, condition: Tensor, is_periodic: bool, step: int) -> Tensor:
        windows = plan_windows(
            tuple(x.shape[1:4]), self.window, self.is_shifted, is_periodic, self.mask_logit, x.device, x.dtype
        )
        mixed = self.attn(x.flatten(1, 3), windows, step)
        x = x + self._drop_path(self.norm1(mixed, condition).view(x.shape))
        return x + self._drop_path(self.norm2(self.mlp(x), condition))

    def _drop_path(self, branch: Tensor) -> Tensor:
        if not (self.training and self.drop):
            return branch
        return branch * functional.dropout(branch.new_ones(len(branch), 1, 1, 1, 1), self.drop)


class Downsample(nn.Module):
    """Joins 2×2 tokens into one of twice the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.reduction = nn.LayerNorm(4 * width), linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2] % 2 or x.shape[3] % 2:
            x = functional.pad(x, (0, 0, 0, x.shape[3] % 2, 0, x.shape[2] % 2))
        groups = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).transpose(3, 4)
        return self.reduction(self.norm(groups.flatten(4)))


class Upsample(nn.Module):
    """Splits each token into 2×2 of half the width, and drops what `Downsample` padded."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lin1, self.norm = linear(width, 2 * width, bias=False), nn.LayerNorm(width // 2)
        self.lin2 = linear(width // 2, width // 2, bias=False)

    def forward(self, x: Tensor, rows: int, columns: int) -> Tensor:
        split = self.lin1(x).unflatten(4, (2, 2, -1)).transpose(3, 4).flatten(4, 5).flatten(2, 3)
        return self.lin2(self.norm(split[:, :, :rows, :columns]))


class Stage(nn.Module):
    """The Swin blocks at one resolution. `Backbone` attaches the layer that leads to the next resolution."""

    downsample: Downsample
    upsample: Upsample

    def __init__(self, blocks: Sequence[SwinBlock]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, condition: Tensor, is_periodic: bool, step: int) -> Tensor:
        for block in self.blocks:
            x = block(x, condition, is_periodic, step)
        return x


def _stages(widths: list[int], depths: list[int], heads: list[int], options: ESFMOptions) -> list[Stage]:
    drops = iter(np.linspace(0, options.drop_path, sum(depths)).tolist())
    return [
        Stage([SwinBlock(width, num_heads, index % 2 == 1, next(drops), options) for index in range(depth)])
        for width, depth, num_heads in zip(widths, depths, heads, strict=True)
    ]


class Backbone(nn.Module):
    """A U-Net of Swin stages, conditioned on the lead time."""

    repeated_blocks = ("encoder_layers.*.blocks.*", "decoder_layers.*.blocks.*")
    tensor_plan = {"*_layers.*.blocks.*.mlp.fc1": "column", "*_layers.*.blocks.*.mlp.fc2": "row"}  # noqa: RUF012
    autocast_layers = ("*_layers",)

    def __init__(self, options: ESFMOptions) -> None:
        super().__init__()
        self.time_mlp = condition_mlp(options.embed_dim)
        widths = [options.embed_dim << stage for stage in range(len(options.encoder_depths))]
        down = _stages(widths, options.encoder_depths, options.encoder_num_heads, options)
        up = _stages(widths[::-1], options.decoder_depths, options.decoder_num_heads, options)
        for index, (finer, coarser) in enumerate(itertools.pairwise(widths)):
            down[index].downsample, up[-2 - index].upsample = Downsample(finer), Upsample(coarser)
        self.encoder_layers, self.decoder_layers = nn.ModuleList(down), nn.ModuleList(up)

    def forward(self, x: Tensor, lead_hours: float, is_periodic: bool, step: int = 0) -> Tensor:
        """Maps (B, K, h, w, D) to (B, K, h, w, 2D). `step` chooses the LoRA, if there are any."""
        lead = encodings.value_features(
            (lead_hours,), encodings.LEAD_WAVELENGTHS, x.shape[-1], x.device, x.dtype
        )
        with full_precision(x):
            condition = self.time_mlp(lead[0])
        last = len(self.encoder_layers) - 1
        skips = []
        for index, stage in enumerate(self.encoder_layers):
            x = stage(x, condition, is_periodic, step)
            skips.append(x)
            if index < last:
                x = stage.downsample(x).to(x.dtype)  # type: ignore[operator]
        for index, stage in enumerate(self.decoder_layers):
            x = stage(x, condition, is_periodic, step)
            if index < last:
                skip = skips[last - 1 - index]
                x = stage.upsample(x, *skip.shape[2:4]).to(x.dtype)  # type: ignore[operator]
                # The published weights were trained without a skip on the first step up.
                x = x + skip if index else x
        return torch.cat([x, skips[0]], -1)
