defaults:
  - /options/runner.domains.weather.ESFM@_here_
  - _self_

# Small enough for a CPU.
embed_dim: 32
num_heads: 2
head_dim: 16
window_size: [2, 4, 4]
encoder_depths: [2, 2]
encoder_num_heads: [2, 4]
decoder_depths: [2, 2]
decoder_num_heads: [4, 2]
drop_path: 0.0
variable_aggregation: false
num_max_ensembles: null
autocast_decoder: true
# The usual -100 gives denormal attention weights, which are slow on a CPU.
window_mask_logit: -1000.0

# Weeks of data are too few to learn the climate from.
time_encoding: harmonics
anomalies: true
residual: true
