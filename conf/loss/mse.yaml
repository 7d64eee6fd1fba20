defaults:
  - /options/runner.domains.pde.MSE@_here_
