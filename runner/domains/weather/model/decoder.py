"""The decoder, which maps tokens to normalised fields, at any levels and for each ensemble member."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from runner.domains.precision import full_precision
from runner.domains.weather.form import Form
from runner.domains.weather.model import encodings, noise
from runner.domains.weather.model.columns import ColumnWise
from runner.domains.weather.model.layers import AdaLN, CrossAttention, Perceiver, condition_mlp, linear
from runner.domains.weather.model.patches import Heads, join_patches
from runner.domains.weather.model.vocabulary import Vocabulary
from runner.domains.weather.options import ESFMOptions


def _noise_heads(names: Sequence[str], width: int) -> Heads:
    heads = Heads(names, width, noise.NUM_PARAMETERS)
    for head in heads.values():
        nn.init.zeros_(head.weight)  # type: ignore[arg-type]
        head.bias = nn.Parameter(noise.first_parameters())
    return heads


class Decoder(ColumnWise):
    """Decodes each level by a Perceiver block, and each variable by a linear head."""

    def __init__(self, options: ESFMOptions, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.options, self.vocabulary = options, vocabulary
        width, num_heads = 2 * options.embed_dim, options.num_heads
        self.autocast_layers = ("level_decoder",) if options.autocast_decoder else ()
        if vocabulary.outputs["atmos"]:
            attention = CrossAttention(width, num_heads, width // num_heads, False, options.attention_dropout)
            self.level_decoder = Perceiver(width, attention, options.dec_mlp_ratio)
            self.atmos_levels_embed = linear(width, width)
        for group, names in vocabulary.outputs.items():
            if not names:
                continue
            for suffix, size in vocabulary.patch_sizes.items():
                self.add_module(f"{group}_heads{suffix}", Heads(names, width, size**2))
                if options.has_noise:
                    self.add_module(f"{group}_heads{suffix}_noise", _noise_heads(names, width))
                if options.use_legacy_tails:
                    for member in range(1, options.num_ensemble):
                        self.add_module(
                            f"{group}_heads{suffix}_member_{member}", Heads(names, width, size**2)
                        )
            if options.has_table:
                modulation = AdaLN(width, width, options.ensemble_adaln_scale_bias, std=0.02)
                self.add_module(f"ensemble_embedding_{group}", nn.Embedding(options.ensemble_rows, width))
                self.add_module(f"ensemble_cond_mlp_{group}", condition_mlp(width))
                self.add_module(f"ensemble_adaln_{group}", modulation)

    def forward(self, tokens: Tensor, draws: Tensor, form: Form) -> Tensor:
        """Maps tokens (B, K, h, w, 2D) and the `draws` of `ForecastModel.step` to (B, E, F, H, W)."""
        _, num_latents, height, width, depth = tokens.shape
        tokens = tokens.flatten(2, 3).transpose(0, 1)
        if self.options.add_token_pos_embedding_in_decoder:
            tokens = tokens + encodings.token_features(height, width, depth, tokens.device, tokens.dtype)
        num_rows = 1 if self.options.has_noise else draws.shape[1]
        entries = tokens.shape[1] * num_rows * (num_latents + len(form.outputs.levels)) * depth
        patches = self.in_chunks(partial(self._columns, rows=draws, form=form), tokens, 2, entries)
        size = self.vocabulary.patch_sizes[self.vocabulary.suffix(form.grid)]
        if not self.options.has_noise:
            return join_patches(patches, form.grid, size)
        patches, parameters = patches.split([size**2, noise.NUM_PARAMETERS], -1)
        with full_precision(tokens):
            shifts = noise.perturbations(parameters[:, 0], draws, form.grid, size)
        return join_patches(patches, form.grid, size) + shifts

    def _columns(self, tokens: Tensor, rows: Tensor, form: Form) -> Tensor:
        """Maps (K, B, N, 2D) to (B, E, N, F, P²). With noise, E is 1, and its parameters follow the P²."""
        patches = []
        if form.outputs.surf:
            patches.append(self._patches("surf", tokens[:1], rows, form))
        if form.outputs.atmos:
            levels = encodings.value_features(
                form.level_codes(form.outputs),
                encodings.LEVEL_WAVELENGTHS,
                tokens.shape[-1],
                tokens.device,
                tokens.dtype,
            )
            with full_precision(tokens):
                queries = self.atmos_levels_embed(levels)
            with nullcontext() if self.options.autocast_decoder else full_precision(tokens):
                features = self.level_decoder(queries, tokens[1:].flatten(1, 2))
            patches.append(self._patches("atmos", features.unflatten(1, tokens.shape[1:3]), rows, form))
        return torch.cat(patches, 3)

    def _patches(self, group: str, features: Tensor, rows: Tensor, form: Form) -> Tensor:
        """Maps (C, B, N, 2D) to (B, E, N, V·C, P²). Half precision would round a temperature to 0.1 K."""
        features = features[:, :, None]
        with full_precision(features):
            if self.options.has_table:
                embedding, mlp, modulation = (
                    getattr(self, f"ensemble_{part}_{group}") for part in ("embedding", "cond_mlp", "adaln")
                )
                features = features + modulation(features, mlp(embedding(rows))[:, :, None])
            heads, names = f"{group}_heads{self.vocabulary.suffix(form.grid)}", getattr(form.outputs, group)
            patches = getattr(self, heads)(features, names)
            if self.options.has_noise:
                return torch.cat([patches, getattr(self, f"{heads}_noise")(features, names)], -1)
            if not self.options.use_legacy_tails:
                return patches
            others = [
                getattr(self, f"{heads}_member_{member}") for member in range(1, self.options.num_ensemble)
            ]
            members = torch.cat([patches, *(other(features, names) for other in others)], 1)
            return members.take_along_dim(rows[..., None, None, None], 1)
