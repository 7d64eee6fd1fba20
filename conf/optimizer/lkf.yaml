defaults:
  - /options/runner.optim.LKF@_here_
