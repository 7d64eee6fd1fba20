"""Options of the data parts that belong to no domain."""

from typing import Any, Literal

from runner.base.errors import suggest
from runner.base.options import REQUIRED, OptionError, Options, option


class DatasetsOptions(Options):
    kinds = ("datasets",)

    train: Any = option(REQUIRED, "A map-style dataset of (input, target), by `_target_`.", part=True)
    val: Any = option(None, "The same for validation.", part=True)
    test: Any = option(None, "The same, scored once at the end.", part=True)
    collate: Any = option(
        None, "Joins a list of samples into (inputs, targets); null stacks them.", part=True
    )
    auxiliary_losses: dict[str, float] = option(
        {},
        "Weights of the losses that the model returns, as (output, {name: one value a sample}).",
        minimum=0,
    )

    def check(self) -> None:
        if "main" in self.auxiliary_losses:
            raise OptionError(
                "auxiliary_losses", "main", "that is the name of `loss` itself. Choose another."
            )


class MixOptions(Options):
    sources: dict[str, Any] = option(REQUIRED, "Data configs of one domain, by name.", part=True)
    ratios: dict[str, int] = option({}, "Batches of each source in a turn; 1 if not given.", minimum=1)
    batch_sizes: dict[str, int] = option({}, "By source, in place of `training.batch_size`.", minimum=1)
    mode: Literal["ratio", "once"] = option(
        "ratio", "A source that runs out starts again, so the ratios hold; or it waits for the others."
    )

    def check(self) -> None:
        if not self.sources or "" in self.sources:
            raise OptionError("sources", self.sources, "name at least one source.")
        for key in ("ratios", "batch_sizes"):
            for name, value in getattr(self, key).items():
                if name not in self.sources:
                    raise OptionError(
                        f"{key}.{name}", value, f"no such source. {suggest(name, self.sources)}"
                    )
