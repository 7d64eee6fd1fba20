"""Declares the config keys of multi-task training, under `tasks.NAME`."""

from typing import Any

from runner.config.options import Options, option


class TaskSettings(Options):
    """Holds the keys of one task in multi-task training, under `tasks.NAME`."""

    data: Any = option(
        None, "Gives this task its own data. With null, it uses the top-level `data`.", part=True
    )
    loss: Any = option(
        None, "Gives this task its own loss. With null, it uses the top-level `loss`.", part=True
    )
    metrics: dict[str, Any] | None = option(
        None, "Gives this task its own metrics. With null, it uses the top-level `metrics`.", part=True
    )
    model: dict[str, Any] = option({}, "Overrides keys of the top-level `model` for this task.", part=True)
    probability: float | None = option(
        None,
        "Sets the relative probability that a step trains this task. With null, it is proportional to the "
        "task's number of batches.",
        minimum=0,
    )
    epochs: float | None = option(
        None,
        "Makes this many passes over the task's data, on average. It sets the probabilities and the run's "
        "length.",
        above=0,
    )
    batch_size: int | None = option(
        None, "Replaces `training.batch_size` for this task, in samples.", minimum=1
    )
    branch: str | None = option(
        None,
        "Names the task in `init_from` to start from. With null, takes the task of the same name, if there "
        "is one.",
    )
