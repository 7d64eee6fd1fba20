"""The accelerator of the `gpu` tests: whichever torch has."""

from contextlib import contextmanager

import torch

from runner.parallel import devices

KIND = devices.device_type("auto")
ON_DEVICE = f"training.device={KIND}"


def num_ranks():
    """One device still runs its own collectives, DDP and FSDP2, as a group of one."""
    return min(torch.accelerator.device_count(), 3)


@contextmanager
def never_waiting():
    """Fails if the host waits for the device."""
    if KIND == "sim":
        from simulated_gpu import meter

        meter.start()
        yield
        assert [record for record in meter.take() if record.kind == "wait"] == []
        return
    switch = torch.get_device_module(KIND).set_sync_debug_mode
    switch("error")
    try:
        yield
    finally:
        switch("default")
