"""An experiment runner for scientific machine learning, configured with Hydra.

`compose` builds a config, and `run` trains it to the end. For a training loop of your own, use `start`,
`train_epoch` and `val_epoch`. `load` opens a trained model, and `runs` ranks the runs in a folder.
"""

import os

from runner.base.exports import lazy_exports

# HDF5 and NetCDF cannot open a file where locks do not work, as on some cluster file systems. HDF5 reads this
# variable only when it is loaded, so it is set before this package imports h5py or netCDF4.
os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")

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
