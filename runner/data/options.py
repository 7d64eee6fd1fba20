"""The options of the data classes that belong to no domain."""

from typing import Any, Literal

from runner.base.errors import suggest
from runner.config.options import REQUIRED, OptionError, Options, option


class DatasetsOptions(Options):
    """The options of `runner.data.Datasets`."""

    kinds = ("datasets",)
    needs_loss = False

    train: Any = option(
        REQUIRED,
        "The `_target_` of the training data: a map-style dataset, or `runner.data.Shards`. Each sample is a "
        "pair (input, target) or a dict.",
        part=True,
    )
    val: Any = option(None, "The validation data, in the same form.", part=True)
    test: Any = option(None, "The test data, which is evaluated once at the end of the run.", part=True)
    collate: Any = option(
        None,
        "A function that joins a list of samples into one pair or dict. Null stacks the samples.",
        part=True,
    )
    val_collate: Any = option(
        None,
        "The function that joins validation and test samples. Null uses `collate`. It is required if "
        "`collate` mixes samples at random, as mixup does.",
        part=True,
    )
    output: str | int | None = option(
        None,
        "The entry of the model's output that the loss and the metrics get, such as `logits` or `0`. Null "
        "gives them the whole output.",
    )
    target: str = option("labels", "The entry of a dict sample that holds its target.")
    label_shift: int | None = option(
        None,
        "With `loss=null`, how many labels at the start of each sequence the model's own loss skips. Null "
        "means 1 for a causal language model of transformers, and 0 otherwise.",
        minimum=0,
    )
    auxiliary_losses: dict[str, float] = option(
        {},
        "The weights of further losses, by name. The model then returns `(output, {name: losses})`, with "
        "one value for each sample.",
        minimum=0,
    )
    # Like a data path, these two may change on a resume: the fingerprint tells if that changes the data.
    watch_files: bool = option(
        True,
        "Counts each file that a dataset's arguments name as part of the data, so that the run stops if the "
        "file changes. Turn it off if such a file is a cache that the dataset writes.",
        machine=True,
    )
    seed_generators: bool = option(
        True,
        "Seeds a dataset's own random generators for each sample, and refuses a dataset whose samples "
        "differ between two reads. With false, such a run neither resumes nor repeats exactly.",
        machine=True,
    )

    def check(self) -> None:
        if "main" in self.auxiliary_losses:
            raise OptionError(
                "auxiliary_losses", "main", "this name is reserved for `loss` itself. Choose another."
            )


class ShardsOptions(Options):
    """The options of `runner.data.Shards`."""

    files: str | list[str] = option(
        REQUIRED, "The shard files, as paths or as patterns with `*`.", path=True, machine=True
    )
    read: Any = option(
        REQUIRED, "The `_target_` of a function that takes a path and yields its samples.", part=True
    )
    counts: int | list[int] | None = option(
        None,
        "The number of samples in each shard but the last, or a list with a number for every shard. Null "
        "reads all shards once to count them.",
        minimum=0,
    )
    at_once: int = option(4, "How many shards are held in memory and shuffled together.", minimum=1)
    numeric_order: bool = option(
        True, "Sorts the matching files by the numbers in their names, 9 before 10. False sorts them as text."
    )
    check_every_shard: bool = option(
        True,
        "Takes a checksum of each shard at the first start, so that a resume refuses any rewritten one. "
        "With false, only four shards are checked.",
    )


class MixOptions(Options):
    """The options of `runner.data.Mix`."""

    sources: dict[str, Any] = option(
        REQUIRED, "The data configs to mix, by name. All must be of one domain.", part=True
    )
    ratios: dict[str, int] = option(
        {}, "The number of consecutive batches from each source, by its name. The default is 1.", minimum=1
    )
    batch_sizes: dict[str, int] = option(
        {}, "The batch size of each source, in place of `training.batch_size`.", minimum=1
    )
    mode: Literal["ratio", "once"] = option(
        "ratio",
        "What a source does when it runs out. With `ratio` it starts again, so that the ratios hold. With "
        "`once` it waits until the other sources have run out too.",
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
