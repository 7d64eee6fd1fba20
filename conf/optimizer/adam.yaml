defaults:
  - /options/runner.optim.Adam@_here_
