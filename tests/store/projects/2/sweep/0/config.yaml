format: 2
seed: 0
run_dir: /runs/demo/sweep/0
tags: []
note: null
model:
  _target_: model.Classifier
  width: 3
  depth: 1
  num_classes: 3
loss:
  _target_: torch.nn.CrossEntropyLoss
data:
  _target_: runner.data.Datasets
  train:
    _target_: dataset.Spirals
    count: 16
    num_classes: 3
    seed: 0
  val:
    _target_: dataset.Spirals
    count: 8
    num_classes: 3
    seed: 1
  test: null
  collate: null
  val_collate: null
  output: null
  target: labels
  label_shift: null
  auxiliary_losses: {}
  watch_files: true
  seed_generators: true
metrics:
  accuracy:
    _target_: metrics.Accuracy
optimizer:
  _target_: runner.optim.AdamW
  adam_beta1: 0.9
  adam_beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.001
schedule:
  _target_: runner.optim.Cosine
  start_lr: 0.01
  warmup_steps: null
  warmup_ratio: 0.0
  warmup_start_factor: 0.0
  stop_lr: null
  stop_lr_ratio: 0.01
tasks: {}
shared: []
init_from: null
init:
  weights: last
  branch: null
  architecture: false
  trust: false
  strict: true
  fresh: []
  may_change: null
  bias: auto
best:
  keep: null
  score: accuracy
  mode: null
  start_step: 0
  patience: null
training:
  steps: 6
  samples: null
  tokens: null
  epochs: 12.0
  clock: steps
  batch_size: 4
  batch_tokens: null
  rampup:
    start: null
    increment: 1
    samples: 1
  precision: fp64
  tf32: false
  max_grad_norm: null
  parameter_groups: []
  final_weight_decay: null
  weight_decay_curve: linear
  weighting: sample
  nan_skips: 0
  ema_decay: null
  final_bias: null
  callbacks: []
  freeze: []
  dropout: true
  batch_statistics: true
  coupling: auto
  device: auto
  processes: auto
  zero_stage: 0
  replicas: 1
  tensor_parallel: 1
  context_parallel: 1
  pipeline_parallel: 1
  pipeline_chunks: 1
  pipeline_split: null
  expert_parallel: 1
  encoder_parallel: false
  encoder_micro_batch_size: null
  micro_batch_size: null
  micro_batch_tokens: null
  balance: false
  blocks: []
  activation_checkpointing: false
  workers: auto
  threads: null
  backend: null
  timeout_minutes: 30.0
  requeue: false
  stop_at_step: 2
  max_minutes: null
  deterministic: false
  compile: false
  compile_mode: default
  cudnn_attention: false
  gc_every_steps: null
  empty_cache_every_steps: null
  detect_anomaly: false
checkpoint:
  every_steps: 500
  every_minutes: null
  keep: 3
  keep_every_steps: null
  verify_model: true
validation:
  every_steps: null
  max_samples: null
  limit: null
  sanity_batches: 2
  prompts: []
logging:
  every_steps: 1
  tensorboard: false
  plots: false
  wandb_project: null
  wandb_entity: null
  wandb_name: null
  wandb_id: null
  wandb_images: true
diagnostics:
  norms: false
  norm_depth: 3
  timers: 0
  cost: false
  peak_tflops: null
  system: false
  samples: false
  profile_steps: null
  profile_memory: false
stats:
  mode: update
  file: null
sweep:
  parallel: null
  halving: null
resume:
  reset_optimizer: false
  restart_data: false
  extend_to: null
fork:
  parent: null
  step: null
  cooldown: null
  reset_optimizer: false
  restart_data: false
  new_length: false
  first_seed: null
  before: []
