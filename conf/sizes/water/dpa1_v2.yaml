# With experiment=water, model=dpa1_v2 has the same sizes as se_a.
defaults:
  - /sizes/water/se_a@_here_
