# With experiment=atoms, model=dpa1 has the same sizes as se_a.
defaults:
  - /sizes/atoms/se_a@_here_
