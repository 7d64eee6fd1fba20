defaults:
  - /options/runner.domains.atomistic.Atoms@_here_
