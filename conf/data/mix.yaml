# Several data sets of one domain that train one model. Each batch comes from one source, and each source is
# validated separately. See docs/scale.md.
defaults:
  - /options/runner.data.Mix@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.data.Mix

# Common keys, at their defaults:
ratios: {}  # Number of batches that each source gives in one round, by name. The default is 1.
batch_sizes: {}  # Batch size of each source, by name. The default is training.batch_size.
mode: ratio  # ratio restarts a source that has run out. once lets it wait for the others.

# Keys that this preset changes:
sources: {}  # The data configs, by name. Add one with +data@data.sources.NAME=darcy.
