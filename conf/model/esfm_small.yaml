defaults:
  - /options/runner.domains.weather.ESFM@_here_
  - _self_

# The size of Aurora small, with the encoder of ESFM. The options default to it.
autocast_decoder: true
