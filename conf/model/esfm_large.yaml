# ESFM, a weather model that extends Aurora, in the size of Aurora at 0.25 degrees. See docs/weather.md.
defaults:
  - /options/runner.domains.weather.ESFM@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.weather.ESFM

# Common keys, at their defaults:
patch_size: 4  # Side of a token's patch, in grid cells.
num_ensemble: 1  # Number of ensemble members in each forecast.
aurora_file: null  # A state dict in Aurora's format to start from.

# Keys that this preset changes:
embed_dim: 512  # Width of the tokens.
num_heads: 16  # Attention heads of the Perceiver blocks.
encoder_depths: [6, 10, 8]  # Number of Swin blocks in each stage.
encoder_num_heads: [8, 16, 32]  # Attention heads in each stage.
decoder_depths: [8, 10, 6]
decoder_num_heads: [32, 16, 8]
autocast_decoder: true  # The decoder's Perceiver block follows training.precision.
