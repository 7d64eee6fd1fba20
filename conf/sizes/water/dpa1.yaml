# With experiment=water, model=dpa1 has the same sizes as se_a.
defaults:
  - /sizes/water/se_a@_here_
