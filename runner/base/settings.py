"""The config keys that belong to no model, loss, optimizer or data."""

from typing import Any, Literal

from runner.base.options import REQUIRED, OptionError, Options, option


class ParameterGroup(Options):
    match: str = option(REQUIRED, "Name pattern; a parameter joins the first group that matches it.")
    lr_scale: float = option(1.0, "Multiplies the scheduled rate.", minimum=0)
    weight_decay: float | None = option(None, "A constant decay in place of the optimizer's.", minimum=0)
    schedule: Any = option(None, "A schedule of its own, by `_target_`.", part=True)


class Rampup(Options):
    start: int | None = option(None, "Batch size of the first update; null for no ramp-up.", minimum=1)
    increment: int = option(1, "Samples added to the batch at each stair.", minimum=1)
    samples: int = option(1, "Samples consumed by the time the batch is full.", minimum=1)


class Training(Options):
    steps: int | None = option(None, "Length in updates; wins over the other lengths.", minimum=0)
    samples: int | None = option(None, "Length in samples; wins over `epochs`.", minimum=1)
    tokens: int | None = option(None, "Length in atoms, points or cells; wins over `epochs`.", minimum=1)
    epochs: float = option(1.0, "Length in passes over the training data.", above=0)
    clock: Literal["steps", "samples", "tokens"] = option("steps", "The unit in which schedules count.")
    batch_size: int = option(4, "Samples per update, over all ranks.", minimum=1)
    batch_tokens: int | None = option(
        None, "Tokens per update, in place of `batch_size`; a larger sample goes alone.", minimum=1
    )
    rampup: Rampup = option({}, "Grows the batch to `batch_size`.")
    precision: Literal["fp32", "fp64", "bf16", "fp16"] = option(
        "fp32", "`bf16` and `fp16` are autocast over float32 weights; `fp16` scales the loss."
    )
    tf32: bool = option(False, "Lets CUDA round float32 products and convolutions to 10 bits.")
    max_grad_norm: float | None = option(None, "Clips the norm of the whole gradient.", above=0)
    parameter_groups: list[ParameterGroup] = option([], "Rates and decay by parameter name.")
    final_weight_decay: float | None = option(
        None, "The optimizer's weight decay moves to this value over the run.", minimum=0
    )
    weight_decay_curve: Literal["linear", "cosine"] = option("linear", "How it moves there.")
    freeze: list[str] = option([], "Name patterns of parameters that do not train.")

    device: str = option("auto", "`cpu`, `cuda`, or `auto`: the accelerator if there is one.", machine=True)
    processes: int | Literal["auto"] = option(
        "auto", "Workers to start; `auto` is one per visible GPU, else one.", minimum=1, machine=True
    )
    zero_stage: Literal[0, 1, 2, 3] = option(
        0, "Shards nothing (DDP), optimizer state, gradients too, or weights too (FSDP2).", machine=True
    )
    replicas: int = option(
        1, "Copies of the sharded model (HSDP); needs stage 2 or 3.", minimum=1, machine=True
    )
    tensor_parallel: int = option(1, "Ranks that split the model's wide layers.", minimum=1, machine=True)
    context_parallel: int = option(1, "Ranks that split each sample's points.", minimum=1, machine=True)
    micro_batch_size: int | None = option(
        None, "The most samples that a rank holds at once.", minimum=1, machine=True
    )
    micro_batch_tokens: int | None = option(
        None, "The most tokens that a rank holds at once.", minimum=1, machine=True
    )
    balance: bool = option(False, "Deals each batch to the ranks by cost, not in order.", machine=True)
    blocks: list[str] = option(
        [], "Modules to shard and recompute one by one, besides the model's own, as `layers.*`.", machine=True
    )
    activation_checkpointing: bool = option(
        False, "Recomputes each block in the backward pass, to save memory.", machine=True
    )
    workers: int | Literal["auto"] = option(
        "auto", "Processes per rank that load ahead; `auto` is 2 on a GPU, else 0.", minimum=0, machine=True
    )
    threads: int | None = option(
        None, "CPU threads per rank; null shares the cores.", minimum=1, machine=True
    )
    backend: str | None = option(None, "Of the collectives; null follows the device.", machine=True)
    timeout_minutes: float = option(30.0, "Longest wait for another rank.", above=0, machine=True)
    stop_at_step: int | None = option(None, "Saves and stops at this step.", minimum=0, machine=True)
    max_minutes: float | None = option(None, "Saves and stops after this time.", above=0, machine=True)
    deterministic: bool = option(False, "Uses only kernels that repeat bit for bit.", machine=True)
    detect_anomaly: bool = option(False, "Traces a NaN gradient to its operation; slow.", machine=True)

    def check(self) -> None:
        if self.samples is not None and self.tokens is not None:
            raise OptionError("tokens", self.tokens, "give the length in samples or in tokens, not both.")
        if self.replicas > 1 and self.zero_stage < 2:
            raise OptionError("replicas", self.replicas, "needs training.zero_stage=2 or 3.")
        if self.tensor_parallel > 1 and self.zero_stage == 1:
            raise OptionError("tensor_parallel", self.tensor_parallel, "needs training.zero_stage=0, 2 or 3.")
        if self.processes != "auto":
            self.check_processes(self.processes)
        self._check_rampup()

    def check_processes(self, count: int) -> None:
        if count % (unit := self.replicas * self.tensor_parallel * self.context_parallel):
            problem = f"must be a multiple of replicas × tensor_parallel × context_parallel = {unit}."
            raise OptionError("processes", count, problem)

    def _check_rampup(self) -> None:
        start = self.rampup.start
        if start is None:
            if self.rampup != Rampup():
                raise OptionError("rampup.start", None, "a ramp-up needs its first batch size.")
        elif self.batch_tokens is not None:
            raise OptionError("rampup.start", start, "a ramp-up counts samples; unset training.batch_tokens.")
        elif start >= self.batch_size or (self.batch_size - start) % self.rampup.increment:
            problem = f"must be below training.batch_size={self.batch_size} by a multiple of the increment."
            raise OptionError("rampup.start", start, problem)


class Checkpointing(Options):
    every_steps: int | None = option(500, "Updates between checkpoints; null: on leaving only.", minimum=1)
    keep: int | None = option(3, "How many of the newest to keep; null keeps all.", minimum=1)


class Validation(Options):
    every_steps: int | None = option(
        None, "Updates between validations; null: each epoch. The end is always validated.", minimum=1
    )
    sanity_batches: int = option(2, "Validation batches tried before training.", minimum=0)


class Logging(Options):
    every_steps: int = option(100, "Updates between rows of `metrics.jsonl`.", minimum=1)
    tensorboard: bool = option(True, "Writes `tensorboard/`.")
    plots: bool = option(True, "Draws `plots/` at the end.")


class StatisticsCache(Options):
    mode: Literal["update", "read"] = option("update", "`read` needs a complete cache and never writes.")
    file: str | None = option(None, "The cache, which runs may share; null is the run's own.", path=True)


class Resume(Options):
    reset_optimizer: bool = option(False, "Drops the optimizer's state at the step where the run continues.")
    restart_data: bool = option(False, "Starts the data order again at the step where the run continues.")
    extend_to: int | None = option(
        None, "A new, larger number of steps; the schedule is stretched to it.", minimum=1
    )


class Settings(Options):
    seed: int = option(0, "Decides the initial weights, the data order and all other draws.", minimum=0)
    run_dir: str | None = option(
        None, "The run's folder; null makes a new one under `outputs/`.", path=True, machine=True
    )
    model: Any = option(REQUIRED, "Any `nn.Module`, by `_target_`.", part=True)
    loss: Any = option(REQUIRED, "A loss or a `Task`, by `_target_`.", part=True)
    data: Any = option(REQUIRED, "A `Data`, by `_target_`.", part=True)
    optimizer: Any = option(REQUIRED, "A torch optimizer or the Kalman filter, by `_target_`.", part=True)
    schedule: Any = option(REQUIRED, "The learning rate's schedule, by `_target_`.", part=True)
    training: Training = option({}, "Length, batches, precision and layout.")
    checkpoint: Checkpointing = option({}, "When to save.", machine=True)
    validation: Validation = option({}, "When to validate.", machine=True)
    logging: Logging = option({}, "What to report.", machine=True)
    stats: StatisticsCache = option({}, "The cache of data statistics.", machine=True)
    resume: Resume = option({}, "Deliberate changes to a run that has started.", machine=True)
