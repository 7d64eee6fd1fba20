defaults:
  - /options/runner.domains.weather.StationData@_here_
  - _self_
