defaults:
  - /options/runner.domains.atomistic.PropertyLoss@_here_
