# ESFM, a weather model that extends Aurora, in a size that trains on a CPU. See docs/weather.md.
defaults:
  - /options/runner.domains.weather.ESFM@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.weather.ESFM

# Common keys, at their defaults:
patch_size: 4  # Side of a token's patch, in grid cells.
num_ensemble: 1  # Number of ensemble members in each forecast.

# Keys that this preset changes:
embed_dim: 32  # Width of the tokens.
num_heads: 2  # Attention heads of the Perceiver blocks.
head_dim: 16
window_size: [2, 4, 4]  # The attention window, in tokens: levels, rows, columns.
encoder_depths: [2, 2]  # Number of Swin blocks in each stage.
encoder_num_heads: [2, 4]  # Attention heads in each stage.
decoder_depths: [2, 2]
decoder_num_heads: [4, 2]
drop_path: 0.0  # No stochastic depth.
variable_aggregation: false  # Sums the variables' embeddings, instead of joining them by attention.
num_max_ensembles: null  # With ensemble=fixed, the table of members has only num_ensemble rows.
autocast_decoder: true  # The decoder's Perceiver block follows training.precision.
window_mask_logit: -1000.0  # The usual -100 gives denormal attention weights, which are slow on a CPU.
# A few weeks of data are too little to learn the climate from, so the next three keys build it in.
time_encoding: harmonics  # Encodes the time as harmonics of the day and the year.
anomalies: true  # Works on departures from the training climatology.
residual: true  # Predicts the change from the latest input.
