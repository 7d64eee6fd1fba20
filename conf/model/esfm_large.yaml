defaults:
  - /options/runner.domains.weather.ESFM@_here_
  - _self_

# The size of Aurora at 0.25 degrees, with the encoder of ESFM.
embed_dim: 512
num_heads: 16
encoder_depths: [6, 10, 8]
encoder_num_heads: [8, 16, 32]
decoder_depths: [8, 10, 6]
decoder_num_heads: [32, 16, 8]
autocast_decoder: true
