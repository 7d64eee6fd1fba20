"""Implements the command `clean`, which removes the old checkpoints and the caches of finished runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.base.errors import InputError
from runner.config.options import Options, option
from runner.experiment.launcher import Launcher


class CleanOptions(Options):
    """Holds the options of the command `clean`."""

    yes: bool = option(False, "Removes the listed files. With false, the command only lists them.")
    all: bool = option(
        False,
        "Also removes the last checkpoint, those of `checkpoint.keep_every_steps`, and the statistics "
        "cache. The run can then be neither extended nor forked.",
    )


def clean(paths: Sequence[Path], keys: dict[str, Any], launcher: Launcher) -> int:
    """Lists the files that the finished runs at or below `paths` no longer need, and may remove them."""
    options = CleanOptions.parse(keys)
    from runner.experiment import cleaning  # It imports torch, which `--help` does not need.

    runs = cleaning.runs_within(paths)
    used, total = cleaning.paths_in_use(runs), 0
    for run in runs:
        found = cleaning.find_leftovers(run, used, options.all)
        try:
            if options.yes and found.sizes:
                cleaning.remove(found)
        except InputError as error:
            found.sizes, found.notes = {}, [str(error)]
        lines = [f"{_size(size):>9}  {path.relative_to(run.path)}" for path, size in found.sizes.items()]
        if lines or found.notes:
            print(run.path, *lines, *found.notes, sep="\n  ", flush=True)
        total += sum(found.sizes.values())
    if not total:
        print("There is nothing to remove.")
    else:
        print(
            f"Removed {_size(total)}."
            if options.yes
            else f"{_size(total)} in all. Add yes=true to remove it."
        )
    if not options.all:
        print(
            "Each run keeps its last checkpoint, and those of keep_every_steps. all=true removes those too."
        )
    return 0


def _size(num_bytes: int) -> str:
    """Returns a size in the largest decimal unit that leaves it at 1 or more."""
    power = min((len(str(num_bytes)) - 1) // 3, 4)
    return f"{num_bytes / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{num_bytes} B"
