seed: 0
run_dir: /runs/run
model:
  _target_: runner.domains.language.CausalLM
  name: example/tiny
  pretrained: true
  config: {}
  dropout: null
  lora:
    rank: null
    alpha: null
    dropout: 0.0
    layers: []
  tokenizer: null
loss: null
data:
  _target_: runner.domains.language.Texts
  train: /runs/texts.jsonl
  val: /runs/texts.jsonl
  test: null
  tokenizer: example/tiny
  max_length: 512
  packing: true
optimizer:
  _target_: runner.optim.HybridMuon
  adam_beta1: 0.9
  adam_beta2: 0.95
  weight_decay: 0.001
  momentum: 0.95
  lr_adjust: 0.0
  lr_adjust_coeff: 0.18
  routes: {}
  iteration_precision: auto
  muon_mode: slice
  enable_gram: true
  magma_muon: true
schedule:
  _target_: runner.optim.Cosine
  start_lr: 0.01
  warmup_steps: null
  warmup_ratio: 0.03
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
  steps: 3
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
  precision: fp32
  tf32: false
  max_grad_norm: 1.0
  parameter_groups: []
  final_weight_decay: null
  weight_decay_curve: linear
  weighting: label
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
  pipeline_parallel: 1
  pipeline_split: null
  expert_parallel: 1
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
  stop_at_step: 1
  max_minutes: null
  deterministic: false
  compile: false
  compile_mode: default
  gc_every_steps: null
  empty_cache_every_steps: null
  detect_anomaly: false
checkpoint:
  every_steps: 500
  every_minutes: null
  keep: 3
validation:
  every_steps: null
  max_samples: null
  sanity_batches: 2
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
