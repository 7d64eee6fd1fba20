"""Implements the command `check`, which tests the runner's promises on one experiment."""

import os
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TextIO

from runner.cli import overrides, training
from runner.config.options import Options, option
from runner.config.settings import Settings
from runner.experiment.launcher import Launcher


class CheckOptions(Options):
    """Holds the options of the command `check`."""

    steps: int = option(6, "The number of steps in each of the short runs.", minimum=2)
    skip: list[Literal["micro", "ranks", "resume", "load", "device"]] = option(
        [],
        (
            "The tests to leave out, among `micro`, `ranks`, `resume`, `load` and `device`. Give "
            "`[micro,ranks,device]` for a model that is too large for one process."
        ),
    )


def check(arguments: list[str], launcher: Launcher) -> int:
    """Composes a config as training would, and prints a table of promises. The status is 1 if one fails."""
    options, others = overrides.split_options(CheckOptions, arguments)
    verdicts = []

    def test(settings: Settings) -> None:
        from runner.experiment.promises import Promises

        # The working directory, unlike /tmp, is shared between nodes, and is where real runs will write.
        with tempfile.TemporaryDirectory(prefix=".check_", dir=".") as folder, _silenced() as console:
            for row in Promises(settings, launcher, options.steps, Path(folder).resolve()).rows(options.skip):
                start = f"{row.name:21}{row.verdict:9}"
                print(
                    start + textwrap.indent(row.detail, " " * len(start)).lstrip(), file=console, flush=True
                )
                verdicts.append(row.verdict)

    status = training.run_hydra(others, launcher, instead=test, own_keys=CheckOptions.declared())
    return status or int("FAILED" in verdicts)


@contextmanager
def _silenced() -> Iterator[TextIO]:
    """Discards the standard output of this process and of its workers, and yields the real one."""
    sys.stdout.flush()
    with (
        os.fdopen(os.dup(1), "w", errors="backslashreplace") as console,
        Path(os.devnull).open("w") as nowhere,
    ):
        os.dup2(nowhere.fileno(), 1)
        try:
            yield console
        finally:
            sys.stdout.flush()
            os.dup2(console.fileno(), 1)
