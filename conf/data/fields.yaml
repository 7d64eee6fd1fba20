defaults:
  - /options/runner.domains.pde.Fields@_here_
