defaults:
  - /options/runner.domains.atomistic.SeA@_here_
