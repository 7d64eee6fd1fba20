# Trajectories of Burgers' equation in one periodic dimension, generated on demand.
defaults:
  - /options/runner.domains.pde.Burgers@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.Burgers

# Common keys, at their defaults:
resolution: 32  # Grid points on the unit interval.
frames: 17  # Frames in each trajectory, from time 0 to 1.
viscosity: 0.02
history: 1  # Number of past frames in the model's input.
rollout_steps: 1  # Number of frames that training predicts autoregressively.
num_train: 1000  # Number of training trajectories.
num_val: 128  # Number of validation trajectories.
