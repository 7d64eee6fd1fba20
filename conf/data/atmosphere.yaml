defaults:
  - /options/runner.domains.weather.SimulatedAtmosphere@_here_
  - _self_
