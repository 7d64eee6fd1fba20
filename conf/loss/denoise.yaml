defaults:
  - /options/runner.domains.atomistic.DenoiseLoss@_here_
