defaults:
  - /options/runner.optim.Constant@_here_
