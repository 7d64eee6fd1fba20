defaults:
  - /options/runner.optim.AdamW@_here_
