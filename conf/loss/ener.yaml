defaults:
  - /options/runner.domains.atomistic.EnerLoss@_here_
