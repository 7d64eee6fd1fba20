defaults:
  - /options/runner.domains.pde.Darcy@_here_
