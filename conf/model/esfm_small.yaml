# ESFM, a weather model that extends Aurora, in the size of Aurora small. See docs/weather.md.
defaults:
  - /options/runner.domains.weather.ESFM@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.weather.ESFM

# Common keys, at their defaults:
embed_dim: 256  # Width of the tokens.
encoder_depths: [2, 6, 2]  # Number of Swin blocks in each stage of the encoder.
decoder_depths: [2, 6, 2]  # Number of Swin blocks in each stage of the decoder.
patch_size: 4  # Side of a token's patch, in grid cells.
num_ensemble: 1  # Number of ensemble members in each forecast.
aurora_file: null  # A state dict in Aurora's format to start from.

# Keys that this preset changes:
autocast_decoder: true  # The decoder's Perceiver block follows training.precision.
