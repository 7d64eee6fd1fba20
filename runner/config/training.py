"""The config keys under `training`."""

import math
from typing import Any, Literal

from runner.config.options import REQUIRED, OptionError, Options, option


class ParameterGroup(Options):
    match: str = option(REQUIRED, "Name pattern; a parameter joins the first group that matches it.")
    lr_scale: float = option(1.0, "Multiplies the scheduled rate.", minimum=0)
    weight_decay: float | None = option(None, "A constant decay in place of the optimizer's.", minimum=0)
    schedule: Any = option(None, "A schedule of its own, by `_target_`.", part=True)


class Rampup(Options):
    start: int | None = option(None, "Batch size of the first update; null for no ramp-up.", minimum=1)
    increment: int = option(1, "Samples added to the batch at each stair.", minimum=1)
    samples: int = option(1, "Samples consumed by the time the batch is full.", minimum=1)


MESH_KEYS = ("replicas", "tensor_parallel", "context_parallel", "pipeline_parallel", "expert_parallel")
SINGLE_PROCESS: dict[str, Any] = dict.fromkeys(MESH_KEYS, 1) | {"pipeline_split": None}
"""The keys of `training` for a model that one process can run."""

CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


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
    weighting: Literal["sample", "token", "label"] = option(
        "sample", "What weighs the same in the loss: samples, their tokens, or their labelled entries."
    )
    nan_skips: int = option(0, "Non-finite updates in a row to skip before stopping.", minimum=0)
    ema_decay: float | None = option(
        None,
        "Keeps an average of the weights, which this share of itself survives each update.",
        above=0,
        below=1,
    )
    final_bias: Literal["set", "change"] | None = option(
        None, "Fits the output bias of each saved model to the training data at the end."
    )
    callbacks: list[Any] = option(
        [], "Objects with `before_step` or `after_update`, by `_target_`.", part=True
    )
    freeze: list[str] = option([], "Name patterns of parameters that do not train.")

    device: str = option("auto", "`cpu`, `cuda`, or `auto`: the accelerator if there is one.", machine=True)
    processes: int | Literal["auto"] = option(
        "auto", "Ranks to start; `auto`: the GPUs that a batch can use, else one.", minimum=1, machine=True
    )
    zero_stage: Literal[0, 1, 2, 3] = option(
        0, "Shards nothing (DDP), optimizer state, gradients too, or weights too (FSDP2).", machine=True
    )
    replicas: int = option(
        1, "Copies of the sharded model (HSDP); needs stage 2 or 3.", minimum=1, machine=True
    )
    tensor_parallel: int = option(1, "Ranks that split the model's wide layers.", minimum=1, machine=True)
    context_parallel: int = option(1, "Ranks that split each sample's points.", minimum=1, machine=True)
    pipeline_parallel: int = option(
        1, "Stages that the model's layers are dealt to, each on ranks of its own.", minimum=1, machine=True
    )
    pipeline_split: list[int] | None = option(
        None, "Modules of the plan in each stage; null balances their weights.", minimum=1, machine=True
    )
    expert_parallel: int = option(
        1, "Data-parallel ranks that the model's experts are dealt to.", minimum=1, machine=True
    )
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
        "auto",
        "Processes per rank that load ahead; `auto`: by cores and batch, and 0 on a CPU.",
        minimum=0,
        machine=True,
    )
    threads: int | None = option(
        None,
        "CPU threads per rank; null takes the cores that are free at the first start.",
        minimum=1,
        machine=True,
    )
    backend: str | None = option(None, "Of the collectives; null follows the device.", machine=True)
    timeout_minutes: float = option(
        30.0, "Ends a run in which no rank or loader advances for this long.", above=0, machine=True
    )
    requeue: bool = option(
        False, "Under SLURM, requeues the job after saving on a warning or a time limit.", machine=True
    )
    stop_at_step: int | None = option(None, "Saves and stops at this step.", minimum=0, machine=True)
    max_minutes: float | None = option(None, "Saves and stops after this time.", above=0, machine=True)
    deterministic: bool = option(False, "Uses only kernels that repeat bit for bit.", machine=True)
    compile: bool = option(False, "Runs the model through `torch.compile`.", machine=True)
    compile_mode: CompileMode = option(
        "default", "Its `mode`; `reduce-overhead` and `max-autotune` use CUDA graphs.", machine=True
    )
    gc_every_steps: int | None = option(
        None,
        "Collects Python's garbage at this interval only, so that ranks pause together.",
        minimum=1,
        machine=True,
    )
    empty_cache_every_steps: int | None = option(
        None, "Returns the device's cached memory at this interval.", minimum=1, machine=True
    )
    detect_anomaly: bool = option(False, "Traces a NaN gradient to its operation; slow.", machine=True)

    @property
    def captures_graphs(self) -> bool:
        return self.compile_mode in ("reduce-overhead", "max-autotune")

    @property
    def min_world_size(self) -> int:
        return math.prod(getattr(self, key) for key in MESH_KEYS)

    @property
    def places_parameters(self) -> bool:
        """Whether some ranks hold nothing of a parameter."""
        return self.pipeline_parallel > 1 or self.expert_parallel > 1

    def idle(self) -> dict[str, str]:
        return {"weight_decay_curve": "a final_weight_decay"} if self.final_weight_decay is None else {}

    def check(self) -> None:
        if self.samples is not None and self.tokens is not None:
            raise OptionError("tokens", self.tokens, "give the length in samples or in tokens, not both.")
        if self.replicas > 1 and self.zero_stage < 2:
            raise OptionError("replicas", self.replicas, "needs training.zero_stage=2 or 3.")
        if self.tensor_parallel > 1 and self.zero_stage == 1:
            raise OptionError("tensor_parallel", self.tensor_parallel, "needs training.zero_stage=0, 2 or 3.")
        if self.compile_mode != "default" and not self.compile:
            raise OptionError("compile_mode", self.compile_mode, "needs training.compile=true.")
        if self.processes != "auto":
            self.check_processes(self.processes)
        self._check_rampup()
        self._check_placement()

    def _check_placement(self) -> None:
        if self.pipeline_split is not None and len(self.pipeline_split) != self.pipeline_parallel:
            problem = (
                f"needs a number for each of the training.pipeline_parallel={self.pipeline_parallel} stages."
            )
            raise OptionError("pipeline_split", self.pipeline_split, problem)
        if self.compile and self.places_parameters:
            raise OptionError("compile", "true", "does not go with pipeline_parallel or expert_parallel.")
        if self.expert_parallel > 1 and self.replicas * self.tensor_parallel * self.context_parallel > 1:
            problem = "does not go with replicas, tensor_parallel or context_parallel."
            raise OptionError("expert_parallel", self.expert_parallel, problem)

    def check_processes(self, count: int) -> None:
        if count % self.min_world_size:
            names = " × ".join(key for key in MESH_KEYS if getattr(self, key) > 1)
            problem = f"must be a multiple of {names} = {self.min_world_size}."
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
