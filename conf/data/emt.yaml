defaults:
  - /options/runner.domains.atomistic.Emt@_here_
