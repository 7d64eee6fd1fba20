"""Declares the config keys under `sweep`."""

from typing import Literal

from runner.config.options import Options, option


class Sweep(Options):
    """Holds the keys under `sweep`, which say how the jobs of a sweep are run."""

    parallel: int | Literal["auto"] = option(
        1,
        "Runs this many jobs at once on this machine, each with its own cores or GPUs. `auto` runs as many as "
        "there are GPUs for, or on a CPU cores for.",
        minimum=1,
    )
    halving: int | None = option(
        None,
        "Drops the worst jobs early, by successive halving with this factor. With 3, all jobs run to a ninth "
        "of their steps, the best third to a third, and the best third of those to the end.",
        minimum=2,
    )
