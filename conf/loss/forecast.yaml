defaults:
  - /options/runner.domains.weather.ForecastLoss@_here_
  - _self_
