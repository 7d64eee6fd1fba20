defaults:
  - /options/runner.optim.AdaMuon@_here_
