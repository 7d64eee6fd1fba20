defaults:
  - /options/runner.domains.weather.GridData@_here_
  - _self_
