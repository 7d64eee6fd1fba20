defaults:
  - /options/runner.domains.pde.Burgers@_here_
