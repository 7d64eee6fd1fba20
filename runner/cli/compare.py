"""The command `compare`."""

from pathlib import Path
from typing import Any

from runner.config.options import Options, option
from runner.experiment.comparison import Comparison
from runner.experiment.sweeps import read_sweep


class CompareOptions(Options):
    """The keys that `compare` itself takes."""

    plot: str | None = option(
        None, "The picture to write. By default it is `compare.png`, in the sweep's folder or else here."
    )


def compare(paths: list[Path], keys: dict[str, Any], launcher: object) -> int:
    """Prints a table of the runs at or below `paths`, and plots their learning curves."""
    options = CompareOptions.parse(keys)
    comparison = Comparison(paths)
    print(comparison.table())
    is_one_sweep = len(paths) == 1 and read_sweep(paths[0])
    picture = Path(options.plot or (paths[0] if is_one_sweep else Path.cwd()) / "compare.png")
    comparison.plot(picture)
    print(f"Curves: {picture}")
    return 0
