defaults:
  - options/settings@_global_
  - _self_
  - model: transolver
  # An experiment's sizes for whichever model, and below for whichever optimizer, is chosen.
  - optional sizes@model: ${oc.select:sizes,none}/${oc.select:model,none}
  - loss: relative_l2
  - data: darcy
  - optimizer: adamw
  - optional sizes@optimizer: ${oc.select:sizes,none}/${oc.select:optimizer,none}
  - schedule: one_cycle
  - experiment: darcy
  - sharding: null
  - debug: null
  - multirun_sweeps: null
  - override hydra/job_logging: none

hydra:
  # The run directory belongs to the runner, which makes it only once the config has passed its checks.
  run:
    dir: .
  output_subdir: null
  sweep:
    dir: outputs/${folder_name:}
  job:
    name: runner
  hydra_logging:
    loggers:
      # Hydra would show their notes about a new font cache, and about each request to a model hub.
      matplotlib: {level: WARNING}
      httpx: {level: WARNING}
      httpx2: {level: WARNING}
  callbacks:
    plan_sweep:
      _target_: runner.cli.SweepPlanner
  help:
    template: |
      Trains scientific models from Hydra configs.

        python -m runner [-m] [key=value ...]   train; -m sweeps over comma-separated values
        python -m runner VERB --help            ${commands:}

      == Groups (group=option) ==
      ${groups:}

      == Config (key=value) ==
      $CONFIG
      Use --hydra-help for Hydra's own flags, such as --cfg job and --config-dir.
