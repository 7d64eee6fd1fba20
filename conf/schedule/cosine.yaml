defaults:
  - /options/runner.optim.Cosine@_here_
