"""A Hydra-composed experiment runner for scientific machine learning."""

from runner.base.exports import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        "run": "experiment.launcher",
        "compose": "cli.composition",
        "start": "experiment.script",
        "train_epoch": "jobs.active_run",
        "val_epoch": "jobs.active_run",
        "live_object": "config.live",
        "runs": "experiment.comparison",
        "MultiTask": "multitask",
        "load": "store.model_file",
        "InputError": "base.errors",
        "RunError": "base.errors",
    },
)
