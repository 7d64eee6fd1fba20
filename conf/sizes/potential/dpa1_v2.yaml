defaults:
  - /sizes/potential/se_a@_here_
