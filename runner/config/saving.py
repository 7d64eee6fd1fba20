"""Declares the config keys for what a run saves to continue later: `checkpoint` and `stats`."""

from typing import Literal

from runner.config.options import Options, option


class Checkpointing(Options):
    """Holds the keys under `checkpoint`."""

    every_steps: int | None = option(
        500,
        "Saves a checkpoint every this many steps. With null, saves only when the run stops or ends.",
        minimum=1,
    )
    every_minutes: float | None = option(
        None, "Also saves a checkpoint once this many minutes have passed since the last one.", above=0
    )
    keep: int | None = option(
        3, "Keeps this many of the newest checkpoints. With null, keeps all.", minimum=1
    )
    keep_every_steps: int | None = option(
        None,
        "Also saves a checkpoint every this many steps, and keeps these permanently: neither `keep` nor a "
        "plain `clean` removes them.",
        minimum=1,
    )
    verify_model: bool = option(
        True,
        "Reloads the final model file, and fails the run if its outputs differ from the trained model's. A "
        "custom model is also saved and reloaded before training.",
    )


class StatisticsCache(Options):
    """Holds the keys under `stats`: the cache of the statistics of the training data."""

    mode: Literal["update", "read"] = option(
        "update",
        "With `update`, adds missing statistics to the cache. With `read`, never writes, and fails if one "
        "is missing.",
    )
    file: str | None = option(
        None,
        "Names the cache file, which several runs may share. With null, uses one in the run directory.",
        path=True,
    )
