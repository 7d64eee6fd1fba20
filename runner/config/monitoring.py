"""Declares the config keys that watch a run: `validation`, `best`, `logging` and `diagnostics`."""

from typing import Literal

from runner.config.options import OptionError, Options, option
from runner.config.prompt import Prompt


class Validation(Options):
    """Holds the keys under `validation`."""

    every_steps: int | None = option(
        None,
        "Validates every this many steps, or with null after each epoch. The final model is always "
        "validated.",
        minimum=1,
    )
    max_samples: int | None = option(
        None,
        "Validates on a fixed subset of this many samples during the run. The last validation uses all.",
        minimum=1,
    )
    limit: int | None = option(
        None,
        "Limits every evaluation to this many samples, including the last validation and the test. Use it "
        "for quick trials.",
        minimum=1,
    )
    sanity_batches: int = option(
        2, "Runs this many validation batches before training, to find errors early.", minimum=0
    )
    prompts: list[str | Prompt] = option(
        [],
        "Logs a language model's greedy answers to these prompts at each validation. An entry is a text, or "
        "a mapping of `generate`'s keys: `prompt`, and any of `image`, `system`, `chat`, `max_new_tokens`.",
    )

    def each_prompt(self) -> list[Prompt]:
        """Returns the `prompts`, with each plain text as a `Prompt` too."""
        return [Prompt(prompt=each) if isinstance(each, str) else each for each in self.prompts]


class Best(Options):
    """Holds the keys under `best`: the run's objective, its best models, and early stopping."""

    keep: int | None = option(
        None,
        "Keeps this many of the models with the best objective, in `best/`. With null, keeps one if there "
        "is a `patience`, and else none.",
        minimum=0,
    )
    score: str | None = option(
        None,
        "Names the validation metric that is the run's objective. Best models, early stopping, searches and "
        "`compare` follow it. With null, uses the task's main metric.",
    )
    mode: Literal["min", "max"] | None = option(
        None,
        "Says whether a lower (`min`) or a higher (`max`) objective is better. With null, uses the "
        "direction that the metric or the task declares.",
    )
    start_step: int = option(
        0,
        "Ignores the validations before this step, when ranking the best models and counting the patience.",
        minimum=0,
    )
    patience: int | None = option(
        None,
        "Stops the run early after this many validations in a row without a new best. The best model is "
        "kept, and gives the run's objective and test metrics.",
        minimum=1,
    )

    @property
    def num_kept(self) -> int:
        """The number of best models that are kept on disk."""
        return int(self.patience is not None) if self.keep is None else self.keep

    def check(self) -> None:
        if not self.keep and self.patience is None and self.start_step:
            raise OptionError(
                "keep",
                self.keep,
                (
                    "best.start_step has no effect unless best models are kept or best.patience is set. "
                    "Try best.keep=1."
                ),
            )


class Logging(Options):
    """Holds the keys under `logging`."""

    every_steps: int = option(
        100, "Logs the training metrics to `metrics.jsonl` every this many steps.", minimum=1
    )
    tensorboard: bool = option(True, "Writes TensorBoard logs to `tensorboard/`.")
    plots: bool = option(True, "Saves plots to `plots/` at the end of the run.")
    wandb_project: str | None = option(None, "Also logs to this Weights & Biases (W&B) project.")
    wandb_entity: str | None = option(None, "Names the W&B team or user. With null, uses your own account.")
    wandb_name: str | None = option(None, "Sets the name under which W&B shows the run.")
    wandb_id: str | None = option(
        None, "Continues the W&B run with this id. With null, each start is a new W&B run, all in one group."
    )
    wandb_images: bool = option(True, "Also uploads the plots to W&B.")

    def idle(self) -> dict[str, str]:
        keys = ("wandb_entity", "wandb_name", "wandb_id", "wandb_images")
        return {} if self.wandb_project else dict.fromkeys(keys, "a wandb_project")


class Diagnostics(Options):
    """Holds the keys under `diagnostics`. None of them changes the result."""

    norms: bool = option(
        False,
        "Logs the norms of the gradients and weights of each module, and counts of zeros, at logged steps.",
    )
    norm_depth: int = option(
        3, "Groups those norms by this many leading parts of the module's dotted name.", minimum=1
    )
    timers: Literal[0, 1, 2] = option(
        0,
        "Chooses what is timed. Level 0 times the step and the wait for data. Level 1 adds the gradient "
        "computation and the optimizer, and level 2 the forward and backward passes. Levels 1 and 2 wait "
        "for the device, which slows training.",
    )
    cost: bool = option(
        False,
        "Counts the FLOPs of a few samples at the start. Logs the run's FLOPs so far, FLOP/s, and their "
        "share of the devices' peak (MFU).",
    )
    peak_tflops: float | None = option(
        None,
        "Gives one device's dense peak at the run's precision, in TFLOP/s. With null, the usual data-centre "
        "GPUs are looked up by name.",
        above=0,
    )
    system: bool = option(False, "Logs the use of the CPU, the RAM and the device.")
    samples: bool = option(False, "Records the sample ids of each step in `samples.jsonl`.")
    profile_steps: list[int] | None = option(
        None,
        "Traces the steps in the range [first, end) with the PyTorch profiler, into `profile/`.",
        minimum=0,
    )
    profile_memory: bool = option(
        False, "Adds memory allocations to the profiler's trace and, on CUDA, saves a memory snapshot."
    )

    def idle(self) -> dict[str, str]:
        without_norms = {} if self.norms else {"norm_depth": "norms=true"}
        return without_norms | ({} if self.cost else {"peak_tflops": "cost=true"})

    def check(self) -> None:
        window = self.profile_steps
        if window is not None and (len(window) != 2 or window[0] >= window[1]):
            raise OptionError("profile_steps", window, "expected [first, end], such as [10, 12].")
        if self.profile_memory and window is None:
            raise OptionError(
                "profile_memory",
                "true",
                "needs the steps to profile. Add, for example, diagnostics.profile_steps=[0,2].",
            )
