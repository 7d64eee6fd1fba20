"""Declares the config keys under `sweep`."""

from typing import Literal

from runner.config.options import OptionError, Options, option


class Sweep(Options):
    """Holds the keys under `sweep`, which say how the jobs of a sweep are run."""

    parallel: int | Literal["auto"] | None = option(
        None,
        "Runs this many jobs at once on this machine, each in its own process and with its own cores or "
        "GPUs. `auto` fills the GPUs, or else the cores. With null, the jobs run in turn in one process.",
        minimum=1,
    )
    halving: int | None = option(
        None,
        "Drops the worst jobs early, by successive halving with this factor. With 3, all jobs train for a "
        "ninth of their steps. The best third continue to a third of their steps, and the best third of "
        "those to the end.",
        minimum=2,
    )

    def refuse_any(self, problem: str) -> None:
        """Raises an `OptionError` with `problem` if one of the keys is set."""
        for key, value in self.as_dict().items():
            if value is not None:
                raise OptionError(f"sweep.{key}", value, problem)
