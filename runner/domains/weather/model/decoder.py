"""The decoder, which maps tokens to normalised fields, at any levels and for each ensemble member."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from runner.domains.precision import full_precision
from runner.domains.weather.form import Form
from runner.domains.weather.model import encodings
from runner.domains.weather.model.columns import ColumnWise
from runner.domains.weather.model.layers import AdaLN, CrossAttention, Perceiver, condition_mlp, linear
from runner.domains.weather.model.patches import Heads, join_patches
from runner.domains.weather.model.vocabulary import Vocabulary
from runner.domains.weather.options import ESFMOptions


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
                self.add_module(f"{group}_heads{suffix}", Heads(names, width, size))
                if options.use_legacy_tails:
                    for member in range(1, options.num_ensemble):
                        self.add_module(f"{group}_heads{suffix}_member_{member}", Heads(names, width, size))
            if options.num_ensemble > 1 and not options.use_legacy_tails:
                modulation = AdaLN(width, width, options.ensemble_adaln_scale_bias, std=0.02)
                self.add_module(f"ensemble_embedding_{group}", nn.Embedding(options.ensemble_rows, width))
                self.add_module(f"ensemble_cond_mlp_{group}", condition_mlp(width))
                self.add_module(f"ensemble_adaln_{group}", modulation)

    def forward(self, tokens: Tensor, rows: Tensor, form: Form) -> Tensor:
        """Maps tokens (B, K, h, w, 2D) and the members' table rows (B or 1, E) to (B, E, F, H, W)."""
        _, num_latents, height, width, depth = tokens.shape
        tokens = tokens.flatten(2, 3).transpose(0, 1)
        if self.options.add_token_pos_embedding_in_decoder:
            tokens = tokens + encodings.token_features(height, width, depth, tokens.device, tokens.dtype)
        entries = tokens.shape[1] * rows.shape[1] * (num_latents + len(form.outputs.levels)) * depth
        patches = self.in_chunks(partial(self._columns, rows=rows, form=form), tokens, 2, entries)
        return join_patches(
            patches, form.grid, self.vocabulary.patch_sizes[self.vocabulary.suffix(form.grid)]
        )

    def _columns(self, tokens: Tensor, rows: Tensor, form: Form) -> Tensor:
        """Maps (K, B, N, 2D) to (B, E, N, F, P²)."""
        patches = []
        if form.outputs.surf:
            patches.append(self._patches("surf", tokens[:1], rows, form))
        if form.outputs.atmos:
            levels = encodings.value_features(
                form.outputs.levels,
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
            if self.options.num_ensemble > 1 and not self.options.use_legacy_tails:
                embedding, mlp, modulation = (
                    getattr(self, f"ensemble_{part}_{group}") for part in ("embedding", "cond_mlp", "adaln")
                )
                features = features + modulation(features, mlp(embedding(rows))[:, :, None])
            heads, names = f"{group}_heads{self.vocabulary.suffix(form.grid)}", getattr(form.outputs, group)
            patches = getattr(self, heads)(features, names)
            if not self.options.use_legacy_tails:
                return patches
            others = [
                getattr(self, f"{heads}_member_{member}") for member in range(1, self.options.num_ensemble)
            ]
            members = torch.cat([patches, *(other(features, names) for other in others)], 1)
            return members.take_along_dim(rows[..., None, None, None], 1)
