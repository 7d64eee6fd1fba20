_target_: runner.data.Datasets
train: {_target_: spirals.Spirals, count: 512, seed: 0}
val: {_target_: spirals.Spirals, count: 128, seed: 1}
