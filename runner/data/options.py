"""Options of the data parts that belong to no domain."""

from typing import Any, Literal

from runner.base.errors import suggest
from runner.config.options import REQUIRED, OptionError, Options, option


class DatasetsOptions(Options):
    kinds = ("datasets",)
    needs_loss = False

    train: Any = option(
        REQUIRED, "A map-style dataset, or `Shards`, of pairs or dicts, by `_target_`.", part=True
    )
    val: Any = option(None, "The same for validation.", part=True)
    test: Any = option(None, "The same, scored once at the end.", part=True)
    collate: Any = option(None, "Joins a list of samples into one pair or dict; null stacks them.", part=True)
    target: str = option("labels", "The entry of a dict sample that holds its target.")
    label_shift: int | None = option(
        None, "Leading labels that the model's own loss skips; null: 1 for causal transformers.", minimum=0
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


class ShardsOptions(Options):
    files: str | list[str] = option(
        REQUIRED, "The shards: paths, or patterns with `*`.", path=True, machine=True
    )
    read: Any = option(REQUIRED, "A function that yields the samples of one path, by `_target_`.", part=True)
    counts: int | list[int] | None = option(
        None, "Samples in each shard but the last, or a list for all; null reads all to count.", minimum=0
    )
    at_once: int = option(4, "Shards that are held, and whose samples are shuffled together.", minimum=1)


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
