"""Lets one model train on several data sets of the same domain."""

from typing import Any

from runner.config.options import OptionError
from runner.contracts import Data
from runner.data.options import MixOptions


class Mix:
    """Trains one model on several data sets, which are called the sources of the mix.

    Each batch comes from a single source. The sources take turns, and each has its own metrics. The config
    reference lists the arguments.
    """

    def __init__(self, **options: Any) -> None:
        self.options = MixOptions.parse(options)
        for name, source in self.options.sources.items():
            if not isinstance(source, Data):
                raise OptionError(f"data.sources.{name}", source, "must be a data config, with a _target_.")
