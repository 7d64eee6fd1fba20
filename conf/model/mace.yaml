defaults:
  - /options/runner.domains.atomistic.Mace@_here_
