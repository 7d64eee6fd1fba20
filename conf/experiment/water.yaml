# @package _global_
# DeePMD-kit's water example, with se_a or, given model=dpa3, with DPA-3. Set data.train and data.val.
defaults:
  - /sizes: water  # Model sizes come from conf/sizes/water/.
  - _self_
  - override /model: se_a
  - override /loss: ener
  - override /data: atoms
  - override /optimizer: adam
  - override /schedule: exp

model:
  type_map: [O, H]
  short_range:
    zbl: false  # DeePMD-kit's model has no repulsive wall.
training:
  steps: 100000
  batch_size: 1
validation:
  every_steps: 1000
