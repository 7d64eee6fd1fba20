defaults:
  - /options/runner.domains.atomistic.Dpa3@_here_
