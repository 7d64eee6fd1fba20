"""Processes, devices and sharding: the only code that calls `torch.distributed` or names a device type."""
