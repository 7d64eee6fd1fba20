defaults:
  - /sizes/water/se_a@_here_
