# Your own observations from weather stations, in CSV tables, NetCDF or Zarr. See docs/weather-files.md.
defaults:
  - /options/runner.domains.weather.StationData@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.weather.StationData

# Common keys, at their defaults:
path: ???  # Required: files, folders or shell patterns.
train_window: ???  # Required: the first and last day of training, such as [2019-03-01, 2019-03-20].
val_window: null  # The first and last day of validation.
surf_vars: []  # Names of the observed variables.
station_column: station  # The table's column with the name of the station.
time_column: time  # The table's column with the time, in UTC unless it has an offset.
lead_hours: 6.0  # The forecast's time step, in hours.
history: 2  # Number of past states in the model's input.
rollout_steps: 1  # Number of steps that training forecasts autoregressively.
