defaults:
  - /options/runner.optim.WSD@_here_
