"""From tokens to normalised fields, at any levels and for each ensemble member."""

import torch
from torch import Tensor, nn

from runner.domains.weather.form import Form
from runner.domains.weather.model import encodings
from runner.domains.weather.model.layers import AdaLN, CrossAttention, Perceiver, condition_mlp, linear
from runner.domains.weather.model.patches import Heads
from runner.domains.weather.model.vocabulary import Vocabulary
from runner.domains.weather.options import ESFMOptions


class Decoder(nn.Module):
    def __init__(self, options: ESFMOptions, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.options, self.vocabulary = options, vocabulary
        width, num_heads = 2 * options.embed_dim, options.num_heads
        if vocabulary.outputs["atmos"]:
            attention = CrossAttention(width, num_heads, width // num_heads, False, options.attention_dropout)
            self.level_decoder = Perceiver(width, attention, options.dec_mlp_ratio)
            self.atmos_levels_embed = linear(width, width)
        for group, names in vocabulary.outputs.items():
            if not names:
                continue
            for suffix, size in vocabulary.patch_sizes.items():
                self.add_module(f"{group}_heads{suffix}", Heads(names, width, size))
            if options.num_ensemble > 1:
                modulation = AdaLN(width, width, options.ensemble_adaln_scale_bias, std=0.02)
                self.add_module(f"ensemble_embedding_{group}", nn.Embedding(options.ensemble_rows, width))
                self.add_module(f"ensemble_cond_mlp_{group}", condition_mlp(width))
                self.add_module(f"ensemble_adaln_{group}", modulation)

    def forward(self, tokens: Tensor, rows: Tensor, form: Form) -> Tensor:
        """(B, K, h, w, 2D) and the members' table rows, (B or 1, E), to (B, E, F, H, W)."""
        batch_size, _, height, width, depth = tokens.shape
        tokens = tokens.flatten(2, 3).transpose(0, 1)
        if self.options.add_token_pos_embedding_in_decoder:
            tokens = tokens + encodings.token_features(height, width, depth, tokens.device, tokens.dtype)
        fields = []
        if form.outputs.surf:
            fields.append(self._fields("surf", tokens[:1], rows, form))
        if form.outputs.atmos:
            levels = encodings.value_features(
                form.outputs.levels, encodings.LEVEL_WAVELENGTHS, depth, tokens.device, tokens.dtype
            )
            features = self.level_decoder(self.atmos_levels_embed(levels), tokens[1:].flatten(1, 2))
            fields.append(self._fields("atmos", features.unflatten(1, (batch_size, -1)), rows, form))
        return torch.cat(fields, 2)

    def _fields(self, group: str, features: Tensor, rows: Tensor, form: Form) -> Tensor:
        """(C, B, h·w, 2D) to (B, E, V·C, H, W)."""
        features = features[:, :, None]
        if self.options.num_ensemble > 1:
            embedding, mlp, modulation = (
                getattr(self, f"ensemble_{part}_{group}") for part in ("embedding", "cond_mlp", "adaln")
            )
            features = features + modulation(features, mlp(embedding(rows))[:, :, None])
        heads = getattr(self, f"{group}_heads{self.vocabulary.suffix(form.grid)}")
        return heads(features, getattr(form.outputs, group), form.grid)
