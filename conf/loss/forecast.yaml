# The loss of weather forecasts: a weighted sum of error terms over variables, pressure levels and grid
# cells.
defaults:
  - /options/runner.domains.weather.ForecastLoss@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.weather.ForecastLoss

# Common keys, at their defaults:
mae_weight: null  # Weight of the mean absolute error. null is 1 for a single member, and 0 for an ensemble.
mse_weight: 0.0  # Weight of the mean squared error.
kernel_crps_weight: null  # Weight of the CRPS. null is 1 for an ensemble (see model.num_ensemble).
latitude_weight: true  # Weights each grid cell by its area.
