defaults:
  - /sizes/atoms/se_a@_here_
