"""Hosts of a test's own: network namespaces that reach nothing but each other."""

import secrets
import shutil
import subprocess
from contextlib import contextmanager

import pytest


def ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextmanager
def host():
    """Yields its name. Skips without the right to make one."""
    name = f"runner-{secrets.token_hex(4)}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    try:
        ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        ip("netns", "delete", name)


def on(name, *command):
    """`ip netns exec` would also mount a /sys in which SLURM finds no cgroup folder."""
    return ["nsenter", f"--net=/run/netns/{name}", *map(str, command)]
