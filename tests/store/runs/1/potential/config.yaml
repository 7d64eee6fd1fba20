seed: 0
run_dir: /runs/potential
model:
  _target_: runner.domains.atomistic.SeA
  type_map: null
  rcut: 4.5
  rcut_smth: 0.5
  sel: auto
  keep_all_neighbours: null
  neuron:
  - 4
  - 8
  axis_neuron: 4
  activation_function: tanh
  resnet_dt: false
  type_one_side: true
  set_davg_zero: false
  env_protection: 0.0
  exclude_types: []
  pair_exclude_types: []
  atom_exclude_types: []
  preset_out_bias: {}
  data_stat_protect: 0.01
  tabulate: null
  tabulate_from: null
  fitting:
    type: null
    neuron:
    - 6
    - 6
    activation_function: tanh
    resnet_dt: true
    numb_fparam: null
    numb_aparam: null
    default_fparam: null
    dim_case_embd: 0
    case_index: 0
    cases: []
    numb_dos: null
    fit_diag: true
    scale: 1.0
    shift_diag: true
    property_name: null
    task_dim: null
    intensive: false
    distinguish_types: true
  spin:
    use_spin: null
    virtual_scale: 0.3
  short_range:
    table: null
    zbl: false
    sw_rmin: 0.8
    sw_rmax: 1.0
    smin_alpha: 0.1
    grid: null
loss:
  _target_: runner.domains.atomistic.EnerLoss
  start_pref_e: 0.02
  limit_pref_e: 1.0
  start_pref_v: 0.0
  limit_pref_v: 0.0
  start_pref_ae: 0.0
  limit_pref_ae: 0.0
  loss_func: mse
  intensive_ener_virial: false
  enable_atom_ener_coeff: false
  start_pref_f: 1000.0
  limit_pref_f: 1.0
  start_pref_pf: 0.0
  limit_pref_pf: 0.0
  start_pref_h: 0.0
  limit_pref_h: 0.0
  start_pref_gf: 0.0
  limit_pref_gf: 0.0
  use_huber: false
  huber_delta: 0.01
  f_use_norm: false
  relative_f: null
data:
  _target_: runner.domains.atomistic.Atoms
  neighbour_cache_mb: 1024.0
  train: /runs/alloy_train.xyz
  val: /runs/alloy_val.xyz
  test: null
  auto_prob: prob_sys_size
  sys_probs: null
  stored_as: {}
optimizer:
  _target_: runner.optim.Adam
  adam_beta1: 0.9
  adam_beta2: 0.999
  eps: 1.0e-08
  weight_decay: 0.0
schedule:
  _target_: runner.optim.Exp
  start_lr: 0.02
  warmup_steps: null
  warmup_ratio: 0.0
  warmup_start_factor: 0.0
  stop_lr: null
  stop_lr_ratio: 3.51e-05
  decay_steps: 5000
  decay_rate: null
  smooth: false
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
  steps: 10
  samples: null
  tokens: null
  epochs: 24.0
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
  every_steps: 100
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
