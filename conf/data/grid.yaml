# Your own gridded weather data, such as ERA5, in NetCDF, GRIB or Zarr. See docs/weather-files.md.
defaults:
  - /options/runner.domains.weather.GridData@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.weather.GridData

# Common keys, at their defaults:
path: ???  # Required: files, Zarr stores, folders, shell patterns or URLs.
train_window: ???  # Required: the first and last day of training, such as [2019-03-01, 2019-03-20].
val_window: null  # The first and last day of validation.
surf_vars: []  # Names of the surface variables.
atmos_vars: []  # Names of the variables on pressure levels, model levels, heights or depths.
atmos_levels: null  # The levels, in hPa if they are pressures. null takes all that the files have.
lead_hours: 6.0  # The forecast's time step, in hours.
history: 2  # Number of past states in the model's input.
rollout_steps: 1  # Number of steps that training forecasts autoregressively.
