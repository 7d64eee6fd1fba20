# With experiment=atoms, model=dpa1_v2 has the same sizes as se_a.
defaults:
  - /sizes/atoms/se_a@_here_
