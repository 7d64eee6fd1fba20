defaults:
  - /options/runner.domains.atomistic.TensorLoss@_here_
