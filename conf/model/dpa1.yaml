defaults:
  - /options/runner.domains.atomistic.Dpa1@_here_
