defaults:
  - /options/runner.data.Mix@_here_
  - _self_

sources: {}
