defaults:
  - /options/runner.optim.Linear@_here_
