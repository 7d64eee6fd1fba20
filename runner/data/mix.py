"""Several data sets that train one model."""

from typing import Any

from runner.config.options import OptionError
from runner.contracts import Data
from runner.data.options import MixOptions


class Mix:
    """Each batch comes from one source. The sources take turns, and are scored apart."""

    def __init__(self, **options: Any) -> None:
        self.options = MixOptions.parse(options)
        for name, source in self.options.sources.items():
            if not isinstance(source, Data):
                raise OptionError(f"data.sources.{name}", source, "must be a data config, with a _target_.")
