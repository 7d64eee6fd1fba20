# Your own time-dependent PDE data. The model learns to predict the next frame from the previous ones.
# See docs/pde.md.
defaults:
  - /options/runner.domains.pde.Trajectories@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.Trajectories

# Common keys, at their defaults:
train: ???  # Required: MATLAB, NumPy, PyTorch, HDF5 or NetCDF files, series of meshes, or folders of them.
val: null  # Validation files. null holds out a part of train.
target_key: null  # Names of the arrays that evolve in time. null infers them from the file.
history: 1  # Number of past frames in the model's input.
rollout_steps: 1  # Number of frames that training predicts autoregressively.
axes: {}  # One letter for each axis of an array, such as nxyt, if the shapes are ambiguous.
subsample: 1  # Keeps every n-th grid point along each axis.
points_per_sample: null  # Trains on this many points of each mesh, drawn anew at each step.
