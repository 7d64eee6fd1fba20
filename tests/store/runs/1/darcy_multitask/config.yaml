seed: 0
run_dir: /runs/darcy_multitask
model:
  _target_: runner.domains.pde.Transolver
  functional_dim: null
  out_dim: null
  embedding_dim: null
  grid_axes: null
  n_layers: 2
  n_hidden: 8
  n_head: 2
  slice_num: 3
  mlp_ratio: 2
  act: gelu
  dropout: 0.0
  structured_shape: null
  unified_pos: false
  ref: 8
  time_input: null
  plus: false
  init_std: null
loss:
  _target_: runner.domains.pde.RelativeL2
  gradient_weight: 0.0
  zero_boundary: false
data: null
optimizer:
  _target_: runner.optim.AdamW
  adam_beta1: 0.9
  adam_beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.001
schedule:
  _target_: runner.optim.OneCycle
  start_lr: 0.005
  warmup_steps: null
  warmup_ratio: 0.3
  warmup_start_factor: 0.04
  stop_lr: null
  stop_lr_ratio: 4.0e-06
  cycle_momentum: true
  base_momentum: 0.85
  max_momentum: 0.95
tasks:
  coarse:
    data:
      _target_: runner.domains.pde.Darcy
      resolution: 5
      num_train: 10
      num_val: 3
      num_test: 0
      seed: 0
    loss: null
    model: {}
    probability: 0.7
    epochs: null
    batch_size: null
    branch: null
  fine:
    data:
      _target_: runner.domains.pde.Darcy
      resolution: 7
      num_train: 10
      num_val: 3
      num_test: 0
      seed: 1
    loss: null
    model: {}
    probability: 0.3
    epochs: null
    batch_size: null
    branch: null
shared:
- network.lift
- network.blocks
init_from: null
init:
  weights: last
  branch: null
  architecture: false
  strict: true
  fresh: []
  bias: auto
best:
  keep: 0
  score: null
  mode: min
  start_step: 0
  patience: null
training:
  steps: 10
  samples: null
  tokens: null
  epochs: 1.0
  clock: steps
  batch_size: 4
  batch_tokens: null
  rampup:
    start: null
    increment: 1
    samples: 1
  precision: fp64
  tf32: false
  max_grad_norm: 1.0
  parameter_groups: []
  final_weight_decay: null
  weight_decay_curve: linear
  weighting: sample
  nan_skips: 0
  ema_decay: null
  final_bias: null
  callbacks: []
  freeze: []
  device: cpu
  processes: auto
  zero_stage: 0
  replicas: 1
  tensor_parallel: 1
  context_parallel: 1
  micro_batch_size: null
  micro_batch_tokens: null
  balance: false
  blocks: []
  activation_checkpointing: false
  workers: auto
  threads: null
  backend: null
  timeout_minutes: 30.0
  stop_at_step: 0
  max_minutes: null
  deterministic: false
  compile: false
  gc_every_steps: null
  empty_cache_every_steps: null
  detect_anomaly: false
checkpoint:
  every_steps: 500
  keep: null
validation:
  every_steps: null
  sanity_batches: 2
logging:
  every_steps: 1
  tensorboard: false
  plots: false
  wandb_project: null
diagnostics:
  norms: false
  norm_depth: 3
  timers: 0
  cost: false
  system: false
  samples: false
  profile_steps: null
  profile_memory: false
stats:
  mode: update
  file: null
resume:
  reset_optimizer: false
  restart_data: false
  extend_to: null
