defaults:
  - /options/runner.optim.LKF@_here_
  - _self_

rule: auto
