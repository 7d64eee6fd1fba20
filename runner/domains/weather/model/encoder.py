"""The encoder, which maps normalised fields to tokens: one for the surface and a few above each patch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.domains.precision import full_precision
from runner.domains.weather.form import Form
from runner.domains.weather.model import encodings
from runner.domains.weather.model.columns import ColumnWise
from runner.domains.weather.model.layers import (
    MLP,
    CrossAttention,
    Perceiver,
    attend,
    key_of,
    linear,
)
from runner.domains.weather.model.patches import Tokeniser, cut_patches
from runner.domains.weather.model.vocabulary import Vocabulary
from runner.domains.weather.options import ESFMOptions


class VariableAttention(nn.Module):
    """Self-attention among the variables of one patch. It maps (V, N, D) to the same shape."""

    def __init__(self, width: int, num_heads: int, dropout: float) -> None:
        super().__init__()
        self.num_heads, self.dropout = num_heads, dropout
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (linear(width, width) for _ in range(4))
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        x = self.ln1(x + attend(self.q_proj(x), self.k_proj(x), self.v_proj(x), self.num_heads, dropout))
        return self.ln2(x + self.out_proj(x))


class Encoder(ColumnWise):
    """Tokenises each variable, joins the variables and the levels, and adds place and time.

    The parts of each group of variables are named `surf_…` and `atmos_…`, as in the published weights.
    """

    autocast_layers = ("*_var_attn", "*_agg")

    def __init__(self, options: ESFMOptions, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.options, self.vocabulary = options, vocabulary
        width = options.embed_dim
        for group, names in vocabulary.inputs.items():
            if names:
                self._add_group(group, names)
        if options.variable_aggregation:
            self.nan_token = nn.Parameter(torch.randn(width))
        self.surf_level_encoding = nn.Parameter(0.02 * torch.randn(width))
        self.surf_mlp, self.surf_norm = MLP(width, options.mlp_ratio), nn.LayerNorm(width)
        if vocabulary.inputs["atmos"] or vocabulary.outputs["atmos"]:
            self.atmos_latents = nn.Parameter(0.02 * torch.randn(options.latent_levels - 1, width))
        if vocabulary.inputs["atmos"]:
            self.atmos_levels_embed, self.level_agg = linear(width, width), self._perceiver()
        self.pos_embed, self.scale_embed, self.lead_time_embed = (linear(width, width) for _ in range(3))
        self.absolute_time_embed = linear(encodings.num_time_features(options), width)

    def _perceiver(self) -> Perceiver:
        o = self.options
        attention = CrossAttention(
            o.embed_dim, o.num_heads, o.head_dim, o.stabilise_level_agg, o.attention_dropout
        )
        return Perceiver(o.embed_dim, attention, o.mlp_ratio)

    def _add_group(self, group: str, names: Sequence[str]) -> None:
        options, width = self.options, self.options.embed_dim
        summed = not options.variable_aggregation
        parts: dict[str, Any] = {
            f"token_embeds{suffix}": Tokeniser(names, width, self.vocabulary.history, size, summed)
            for suffix, size in self.vocabulary.patch_sizes.items()
        }
        if not summed:
            parts |= {
                "vars_embedding": nn.ParameterDict({key_of(name): torch.randn(width) for name in names}),
                "variables_embed": linear(width, width),
                "var_attn": VariableAttention(width, options.num_heads, options.attention_dropout),
                "latents_vars": nn.Parameter(torch.randn(1, width)),
                "vars_agg": self._perceiver(),
            }
        for name, part in parts.items():
            setattr(self, f"{group}_{name}", part)

    def forward(self, history: Tensor, static: Tensor, hours: Tensor, form: Form) -> Tensor:
        """Maps (B, T, F, H, W), ([B,] S, H, W) and (B,) to (B, K, h, w, D). K is 1 without levels."""
        suffix = self.vocabulary.suffix(form.grid)
        size = self.vocabulary.patch_sizes[suffix]
        if form.static or form.computed:
            history = torch.cat([static.unsqueeze(-4).expand(*history.shape[:2], -1, -1, -1), history], 2)
        patches = cut_patches(history, form.grid, size)
        columns = partial(self._columns, suffix=suffix, form=form)
        stack = self.in_chunks(columns, patches, 1, len(patches) * self.options.embed_dim)
        tokens = stack.unflatten(1, (len(history), -1)) + self._place_and_time(hours, form, size)
        return tokens.transpose(0, 1).unflatten(2, (-(-form.grid.shape[0] // size), -1))

    def _columns(self, patches: Tensor, suffix: str, form: Form) -> Tensor:
        """Maps (F, N, T·P²) to (K, N, D)."""
        surf_names, num_columns = form.static + form.computed + form.inputs.surf, patches.shape[1]
        surface = self.surf_level_encoding.expand(num_columns, -1)
        if surf_names:
            surface = surface + self._tokens("surf", suffix, patches[: len(surf_names)], surf_names)
        with full_precision(patches):
            stack = [(surface + self.surf_norm(self.surf_mlp(surface)))[None]]
        if form.inputs.atmos:
            stack.append(self._upper_air(patches[len(surf_names) :], suffix, form))
        elif form.outputs.atmos:
            stack.append(self.atmos_latents[:, None].expand(-1, num_columns, -1))
        return torch.cat(stack)

    def _tokens(self, group: str, suffix: str, patches: Tensor, names: Sequence[str]) -> Tensor:
        """Joins the variables of one group: (V, N, T·P²) to (N, D)."""

        def part(name: str) -> Any:
            return getattr(self, f"{group}_{name}")

        with full_precision(patches):
            tokeniser = part(f"token_embeds{suffix}")
            if not self.options.variable_aggregation:
                return tokeniser.summed(patches, names)
            identities = torch.stack([part("vars_embedding")[key_of(name)] for name in names])
            tokens = tokeniser.separate(patches, names, self.nan_token)
            tokens = tokens + part("variables_embed")(identities)[:, None]
        return part("vars_agg")(part("latents_vars"), part("var_attn")(tokens))[0]

    def _upper_air(self, patches: Tensor, suffix: str, form: Form) -> Tensor:
        """Joins the variables on pressure levels: (V·C, N, T·P²) to (K − 1, N, D)."""
        names, levels = form.inputs.atmos, form.level_codes(form.inputs)
        tokens = self._tokens("atmos", suffix, patches.reshape(len(names), -1, patches.shape[-1]), names)
        with full_precision(patches):
            heights = self.atmos_levels_embed(self._features(levels, encodings.LEVEL_WAVELENGTHS))
        return self.level_agg(self.atmos_latents, tokens.unflatten(0, (len(levels), -1)) + heights[:, None])

    def _place_and_time(self, hours: Tensor, form: Form, patch_size: int) -> Tensor:
        """Returns the embedding of each patch's position and size, and of the times, as (B, h·w, D)."""
        like, width = self.surf_level_encoding, self.options.embed_dim
        float32 = self.options.float32_patch_areas
        with full_precision(like):
            position, scale = encodings.patch_features(
                form.grid.digest, patch_size, self.vocabulary.delta, float32, width, like.device, like.dtype
            )
            lead = self.lead_time_embed(self._features((form.lead_hours,), encodings.LEAD_WAVELENGTHS))
            time = self.absolute_time_embed(encodings.time_features(hours, self.options).to(like.dtype))
            return self.pos_embed(position) + self.scale_embed(scale) + (lead + time)[:, None]

    def _features(self, values: tuple[float, ...], wavelengths: tuple[float, float]) -> Tensor:
        like = self.surf_level_encoding
        return encodings.value_features(values, wavelengths, len(like), like.device, like.dtype)
