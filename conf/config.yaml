# The root config. Choose a group's option with `model=fno`, and set a key with `training.steps=100`.
# `python -m runner --cfg job` prints the composed config, and docs/config.md describes every key.
#
# Three things go beyond plain Hydra:
#
# 1. `options/...` in a defaults list is not a file. Each key is declared once, in a Python class, with its
#    type, default and range, and Hydra reads the defaults from that class. `options/settings` gives `seed`,
#    `training`, `logging` and the other general keys, and `/options/TARGET` gives the keys of a `_target_`.
#    A group file therefore lists only the common keys, but the command line can set all of them.
#
# 2. `sizes/` holds the values that depend on both the experiment and the model, loss or optimizer. They
#    cannot be in the experiment's file, because each model has other keys. An experiment that lists
#    `/sizes: water` gets sizes/water/se_a.yaml with `model=se_a`, and sizes/water/dpa3.yaml with
#    `model=dpa3`. Those values replace the ones in model/. A model without such a file is left as it is.
#
# 3. `${by_optimizer:{default: 5e-3, HybridMuon: 1e-2}}` picks a value by the class name in
#    `optimizer._target_`, or else the `default`. Experiments use it to give each optimizer a suitable
#    learning rate. `${by_model:...}` does the same by `model._target_`. `${if_pretrained:1e-3,1e-2}` is the
#    first value in a run with `init_from` or `model.pretrained`, and else the second. The potentials use it
#    to fine-tune at a lower learning rate.
#
# Later entries of this list override earlier ones, and the command line overrides all.
defaults:
  - options/settings@_global_
  - _self_
  - model: transolver
  # Merges sizes/EXPERIMENT/MODEL.yaml into `model`, if that file exists.
  - optional sizes@model: ${oc.select:sizes,none}/${oc.select:model,none}
  - loss: relative_l2
  # Merges sizes/EXPERIMENT/LOSS.yaml into `loss`, if that file exists.
  - optional sizes@loss: ${oc.select:sizes,none}/${oc.select:loss,none}
  - data: darcy
  - optimizer: adamw
  # Merges sizes/EXPERIMENT/OPTIMIZER.yaml into `optimizer`, if that file exists.
  - optional sizes@optimizer: ${oc.select:sizes,none}/${oc.select:optimizer,none}
  - schedule: one_cycle
  - experiment: darcy
  - sharding: null
  - debug: null
  - multirun_sweeps: null
  - override hydra/job_logging: none

hydra:
  # Hydra must not create the run directory. The runner creates it once the config has passed its checks.
  run:
    dir: .
  output_subdir: null
  sweep:
    dir: outputs/${folder_name:}
  job:
    name: runner
  hydra_logging:
    loggers:
      # Hide these libraries' messages about a new font cache, Optuna's database and each request to a model hub.
      matplotlib: {level: WARNING}
      alembic: {level: WARNING}
      httpx: {level: WARNING}
      httpx2: {level: WARNING}
  callbacks:
    plan_sweep:
      _target_: runner.cli.SweepPlanner
  help:
    template: |
      Trains scientific machine learning models from Hydra configs.

      Usage:
        python -m runner [key=value ...]             trains a model, into a new folder under outputs/
        python -m runner -m key=a,b [key=value ...]  runs a sweep: one job for each combination
        python -m runner COMMAND ...                 runs a command; COMMAND --help explains it

      Examples:
        python -m runner experiment=burgers training.steps=100 run_dir=runs/a
        python -m runner -m optimizer=adamw,hybrid_muon seed=0,1,2 hydra.sweep.dir=runs/sweep
        python -m runner compare runs

      Commands:
      ${commands:}

      Config groups (choose an option with GROUP=OPTION, such as model=fno):
      ${groups:}

      Flags:
        --cfg job            prints all keys and their values, without training; set any with key=value
        --config-dir FOLDER  reads your own config groups from FOLDER, instead of from ./conf
        --hydra-help         lists Hydra's other flags

      The config reference, docs/config.md, describes every key.
