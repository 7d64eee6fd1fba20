# With experiment=potential, model=dpa1_v2 has the same sizes as se_a.
defaults:
  - /sizes/potential/se_a@_here_
