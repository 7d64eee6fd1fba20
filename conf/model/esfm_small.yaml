defaults:
  - /options/runner.domains.weather.ESFM@_here_
  - _self_

# The size of Aurora small, with the encoder of ESFM. These are the defaults of the options.
