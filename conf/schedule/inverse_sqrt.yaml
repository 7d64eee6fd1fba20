defaults:
  - /options/runner.optim.InverseSqrt@_here_
