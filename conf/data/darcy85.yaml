defaults:
  - /options/runner.domains.pde.Darcy@_here_
  - _self_

resolution: 85
num_train: 1024
num_val: 200
