# Your own PDE data: pairs of an input field and its solution, on a grid or a mesh. See docs/pde.md.
defaults:
  - /options/runner.domains.pde.Fields@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.pde.Fields

# Common keys, at their defaults:
train: ???  # Required: MATLAB, NumPy, PyTorch, HDF5, NetCDF or mesh files, or folders of them.
val: null  # Validation files. null holds out a part of train.
input_key: null  # Name of the input array. null tries coeff, x and nu.
target_key: null  # Name of the solution array. null tries sol, y and tensor.
position_key: null  # Name of the array with a mesh's coordinates. null tries pos, vertices and points.
axes: {}  # One letter for each axis of an array, such as ncxy, if the shapes are ambiguous.
subsample: 1  # Keeps every n-th grid point along each axis.
points_per_sample: null  # Trains on this many points of each mesh, drawn anew at each step.
