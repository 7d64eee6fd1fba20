# A small simulated atmosphere, generated on demand: waves that travel around a globe, with a daily cycle.
defaults:
  - /options/runner.domains.weather.SimulatedAtmosphere@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.weather.SimulatedAtmosphere

# Common keys, at their defaults:
num_latitudes: 16  # Rows of the grid. By default it has twice as many columns.
atmos_levels: [500.0, 850.0]  # Pressure levels, in hPa.
num_train: 2048  # Number of training samples.
num_val: 64  # Number of validation samples.
lead_hours: 6.0  # The forecast's time step, in hours.
history: 2  # Number of past states in the model's input.
rollout_steps: 1  # Number of steps that training forecasts autoregressively.
