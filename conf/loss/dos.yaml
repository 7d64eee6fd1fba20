defaults:
  - /options/runner.domains.atomistic.DosLoss@_here_
