"""Reads a buffer on the host, without waiting for the device each time."""

from typing import Any

from torch import Tensor


class HostCopy:
    def __init__(self) -> None:
        self._stamp: object = None
        self._values: Any = None

    def of(self, buffer: Tensor) -> Any:
        """Its values as a list, fetched again only after it has been written to or replaced."""
        stamp = None if buffer.is_inference() else (buffer.data_ptr(), buffer._version)
        if stamp is None or stamp != self._stamp:
            self._stamp, self._values = stamp, buffer.tolist()
        return self._values
