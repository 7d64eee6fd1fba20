# SevenNet, a published potential for 89 elements, to fine-tune or to use as it is. The weights come with the
# sevenn package, which the `sevennet` extra installs.
defaults:
  - /options/runner.domains.atomistic.SevenNet@_here_  # Defaults of all keys (docs/config.md).
  - _self_

_target_: runner.domains.atomistic.SevenNet

# Common keys, at their defaults:
pretrained: 7net-0  # SevenNet-0. 7net-l3i5 is larger and slower.
