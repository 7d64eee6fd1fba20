defaults:
  - /options/runner.domains.pde.RelativeL2@_here_
