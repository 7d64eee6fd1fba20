hydra:
  run:
    dir: .
  sweep:
    dir: sweep
    subdir: ${hydra.job.num}
  launcher:
    _target_: hydra._internal.core_plugins.basic_launcher.BasicLauncher
  sweeper:
    _target_: hydra._internal.core_plugins.basic_sweeper.BasicSweeper
    max_batch_size: null
    params: null
  help:
    app_name: ${hydra.job.name}
    header: '${hydra.help.app_name} is powered by Hydra.

      '
    footer: 'Powered by Hydra (https://hydra.cc)

      Use --hydra-help to view Hydra specific help

      '
    template: "Trains scientific models from Hydra configs.\n\n  python -m runner\
      \ [-m] [key=value ...]   train; -m sweeps over comma-separated values\n  python\
      \ -m runner COMMAND --help         ${commands:}\n\n== Groups (group=option)\
      \ ==\n${groups:}\n\n== Config (key=value) ==\n$CONFIG\nUse --hydra-help for\
      \ Hydra's own flags, such as --cfg job and --config-dir.\n"
  hydra_help:
    template: 'Hydra (${hydra.runtime.version})

      See https://hydra.cc for more info.


      == Flags ==

      $FLAGS_HELP


      == Configuration groups ==

      Compose your configuration from those groups (For example, append hydra/job_logging=disabled
      to command line)


      $HYDRA_CONFIG_GROUPS


      Use ''--cfg hydra'' to Show the Hydra config.

      '
    hydra_help: ???
  hydra_logging:
    version: 1
    formatters:
      simple:
        format: '[%(asctime)s][HYDRA] %(message)s'
    handlers:
      console:
        class: logging.StreamHandler
        formatter: simple
        stream: ext://sys.stdout
    root:
      level: INFO
      handlers:
      - console
    loggers:
      logging_example:
        level: DEBUG
      matplotlib:
        level: WARNING
      httpx:
        level: WARNING
      httpx2:
        level: WARNING
    disable_existing_loggers: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
  env: {}
  mode: MULTIRUN
  searchpath: []
  callbacks:
    plan_sweep:
      _target_: runner.cli.SweepPlanner
  output_subdir: null
  overrides:
    hydra:
    - hydra.sweep.dir=sweep
    - hydra.mode=MULTIRUN
    task:
    - experiment=demo
    - model.width=3
    - model.depth=1
    - data.train.count=16
    - data.val.count=8
    - training.batch_size=4
    - training.steps=6
    - training.precision=fp64
    - logging.every_steps=1
    - logging.plots=false
    - logging.tensorboard=false
    - schedule.start_lr=0.01,0.1
    - training.stop_at_step=2
  job:
    name: runner
    chdir: null
    override_dirname: data.train.count=16,data.val.count=8,experiment=demo,logging.every_steps=1,logging.plots=false,logging.tensorboard=false,model.depth=1,model.width=3,schedule.start_lr=0.01,0.1,training.batch_size=4,training.precision=fp64,training.steps=6,training.stop_at_step=2
    id: ???
    num: ???
    config_name: config
    env_set: {}
    env_copy: []
    config:
      override_dirname:
        kv_sep: '='
        item_sep: ','
        exclude_keys: []
  runtime:
    version: 1.3.8
    version_base: '1.3'
    cwd: /runs/demo
    config_sources:
    - path: hydra.conf
      schema: pkg
      provider: hydra
    - path: /clone/conf
      schema: file
      provider: main
    - path: /clone
      schema: sweeps
      provider: runner
    - path: ''
      schema: defaults
      provider: runner
    - path: /runs/demo/conf
      schema: file
      provider: command-line
    - path: ''
      schema: structured
      provider: schema
    output_dir: ???
    choices:
      multirun_sweeps: null
      debug: null
      sharding: null
      experiment: demo
      schedule: cosine
      optimizer: adamw
      data: null
      loss: null
      model: null
      sizes@optimizer: none/adamw
      sizes@loss: none/None
      sizes@model: none/None
      hydra/env: default
      hydra/callbacks: null
      hydra/job_logging: none
      hydra/hydra_logging: default
      hydra/hydra_help: default
      hydra/help: default
      hydra/sweeper: basic
      hydra/launcher: basic
      hydra/output: default
  verbose: false
seed: 0
run_dir: null
tags: []
note: null
loss:
  _target_: torch.nn.CrossEntropyLoss
data:
  _target_: runner.data.Datasets
  train:
    _target_: dataset.Spirals
    count: 16
    num_classes: ${model.num_classes}
    seed: 0
  val:
    _target_: dataset.Spirals
    count: 8
    num_classes: ${model.num_classes}
    seed: 1
metrics:
  accuracy:
    _target_: metrics.Accuracy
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
  epochs: 12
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
model:
  _target_: model.Classifier
  width: 3
  depth: 1
  num_classes: 3
