defaults:
  - /options/runner.domains.pde.FNO@_here_
