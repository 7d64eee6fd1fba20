defaults:
  - /options/runner.domains.pde.Trajectories@_here_
