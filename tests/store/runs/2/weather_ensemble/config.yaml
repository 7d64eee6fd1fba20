format: 2
seed: 0
run_dir: /runs/weather_ensemble
tags: []
note: null
model:
  _target_: runner.domains.weather.ESFM
  embed_dim: 4
  num_heads: 2
  head_dim: 2
  patch_size: 2
  latent_levels: 2
  window_size:
  - 2
  - 2
  - 2
  window_mask_logit: -1000.0
  encoder_depths:
  - 1
  encoder_num_heads:
  - 2
  decoder_depths:
  - 1
  decoder_num_heads:
  - 2
  mlp_ratio: 1.0
  dec_mlp_ratio: 2.0
  drop_path: 0.0
  attention_dropout: 0.0
  variable_aggregation: false
  stabilise_level_agg: true
  add_qk_norm_to_swin3d: false
  add_token_pos_embedding_in_decoder: false
  use_resolution_specific_patch_tokenizers: false
  autocast_decoder: true
  grid_deg_delta: null
  float32_patch_areas: false
  time_encoding: harmonics
  day_harmonics: 4
  year_harmonics: 1
  residual: true
  anomalies: true
  num_ensemble: 2
  ensemble: noise
  num_max_ensembles: null
  ensemble_adaln_scale_bias: 1.0
  use_legacy_tails: false
  aurora_file: null
  aurora_hub: null
  aurora_options: true
  lora_steps: 0
  sources: {}
loss:
  _target_: runner.domains.weather.ForecastLoss
  mae_weight: null
  mse_weight: 0.0
  mae_on_ensemble_mean: true
  nll_weight: 0.0
  crps_weight: 0.0
  kernel_crps_weight: null
  almost_fair_crps_alpha: null
  spectral_crps_weight: null
  energy_score_weight: null
  stats_loss_weight: 0.0
  latitude_weight: true
  surf_var_weights:
    2t: 3.0
    msl: 1.5
    10u: 0.77
    10v: 0.66
  atmos_var_weights:
    z: 2.8
    t: 1.7
    u: 0.87
    q: 0.78
    v: 0.6
  level_weights: null
  surf_weight: 0.25
  atmos_weight: 1.0
  dataset_weight: 2.0
data:
  _target_: runner.domains.weather.SimulatedAtmosphere
  lead_hours: 6.0
  history: 2
  rollout_steps: 1
  rollout_growth: null
  val_rollout_steps: null
  bounds: {}
  inward_gradient: true
  computed_forcings:
  - solar_zenith
  boundary_cells: 0
  areas: cells
  regions: null
  start_hours: null
  forecast_layout: cf
  masking:
    spatial: 0.0
    vertical: 0.0
    variable: 0.0
    version: 3
    prob_mask_var: 0.2
    prob_mask_spatial: 0.5
    prob_mask_vertical: 0.3
    contiguous_spatial_mask_ratio: 0.2
  climatology_seasons: null
  climatology_harmonics: 0
  climatology_harmonics_gb: 16.0
  climatology_weighs_months: true
  climatology_hours: null
  fair_crps: null
  seasonless_acc: true
  plot_levels: null
  max_memory_gb: 16.0
  num_train: 18
  num_val: 4
  num_test: 0
  num_latitudes: 4
  num_longitudes: null
  surf_vars:
  - 2t
  - msl
  atmos_vars:
  - t
  atmos_levels:
  - 850.0
  seed: 0
metrics: {}
optimizer:
  _target_: runner.optim.AdamW
  adam_beta1: 0.9
  adam_beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.001
schedule:
  _target_: runner.optim.Cosine
  start_lr: 0.002
  warmup_steps: null
  warmup_ratio: 0.05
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
  score: null
  mode: null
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
  dropout: true
  batch_statistics: true
  coupling: auto
  device: cpu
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
  stop_at_step: 0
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
