defaults:
  - /options/runner.optim.Exp@_here_
