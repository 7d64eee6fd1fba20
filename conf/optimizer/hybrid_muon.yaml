defaults:
  - /options/runner.optim.HybridMuon@_here_
