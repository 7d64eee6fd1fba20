"""A callback with which two runs take turns at every step, so that a busy spell of the machine hits both."""

import os
import time
from contextlib import suppress
from pathlib import Path


class Turns:
    """Times each step, and then waits for the other run, which has the other end of the socket `link`.

    The seconds of each step but the first go to `file`, one to a line.
    """

    def __init__(self, link, file):
        self.link, self.file, self.start = link, Path(file), None

    def after_update(self, model, progress, outcome):
        if self.start is not None:
            seconds = time.perf_counter() - self.start
            with self.file.open("a") as lines:
                print(seconds, file=lines)
            with suppress(ConnectionError):  # The other run has ended.
                os.write(self.link, b".")
        with suppress(ConnectionError):
            os.read(self.link, 1)
        self.start = time.perf_counter()
