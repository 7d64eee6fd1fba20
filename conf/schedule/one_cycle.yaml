defaults:
  - /options/runner.optim.OneCycle@_here_
