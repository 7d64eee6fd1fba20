defaults:
  - /options/runner.domains.atomistic.EnerSpinLoss@_here_
