"""Runs in a worker process of `sweep.parallel`, and trains the jobs that it is given one after the other."""

import sys
from typing import Any

import yaml

from runner.base.signals import SignalWatch
from runner.experiment import device_errors, sweeps
from runner.experiment.launcher import Launcher
from runner.launch.pool import serve


def _work(request: dict[str, Any], signals: SignalWatch) -> dict[str, Any]:
    """Counts the accelerators for a device type, or else runs a job and tells how that ended."""
    if "device" in request:
        from runner.parallel.devices import count_accelerators

        return {"count": count_accelerators(request["device"])}
    launcher = Launcher(signals, command=request.pop("command"), defers_requeue=True)
    config = yaml.safe_load(request.pop("config"))
    try:
        sweeps.run_job(config["run_dir"], lambda: config, launcher, None, is_isolated=True, **request)
    except sweeps.JobFailed as failure:
        return {"failure": failure.reason, "has_lost_device": bool(device_errors.culprit)}
    except sweeps.JobStopped as stop:
        return {"stop": stop.code}
    return {}


if __name__ == "__main__":
    serve(sys.argv[1:], _work)
