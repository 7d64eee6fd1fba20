"""Declares the config keys under `training`."""

import math
from typing import Any, Literal

from runner.config.options import REQUIRED, OptionError, Options, option


class ParameterGroup(Options):
    """Holds one entry of `training.parameter_groups`."""

    match: str = option(
        REQUIRED,
        "Selects parameters by this name pattern. A parameter joins the first group that matches it.",
    )
    lr_scale: float = option(1.0, "Multiplies the group's learning rate by this factor.", minimum=0)
    weight_decay: float | None = option(
        None, "Replaces the optimizer's weight decay with this constant for the group.", minimum=0
    )
    schedule: Any = option(None, "Gives the group its own learning rate schedule, by `_target_`.", part=True)


class Rampup(Options):
    """Holds the keys under `training.rampup`, which raise the batch size at the start of a run."""

    start: int | None = option(
        None,
        "Starts with this batch size, in samples, and raises it to `batch_size`. With null, there is no "
        "ramp-up.",
        minimum=1,
    )
    increment: int = option(1, "Adds this many samples to the batch size at each increase.", minimum=1)
    samples: int = option(1, "Reaches the full batch size after training on this many samples.", minimum=1)


MESH_KEYS = ("replicas", "tensor_parallel", "context_parallel", "pipeline_parallel", "expert_parallel")
SINGLE_PROCESS: dict[str, Any] = dict.fromkeys(MESH_KEYS, 1) | {"pipeline_chunks": 1, "pipeline_split": None}
SINGLE_PROCESS |= {"encoder_parallel": False, "encoder_micro_batch_size": None}
"""The values of `training` that turn off all model parallelism, so that one process can run the model."""

CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


class Training(Options):
    """Holds the keys under `training`: first those that affect the result, then the machine keys."""

    steps: int | None = option(
        None,
        "Trains for this many optimizer steps. It overrides `samples`, `tokens` and `epochs`, but a length "
        "on the command line overrides one in a file.",
        minimum=0,
    )
    samples: int | None = option(
        None, "Trains on this many samples in all. It overrides `epochs`.", minimum=1
    )
    tokens: int | None = option(
        None,
        "Trains on this many tokens in all: atoms, mesh points, grid cells or tokens of text. It overrides "
        "`epochs`.",
        minimum=1,
    )
    epochs: float = option(1.0, "Trains for this many passes over the training data.", above=0)
    clock: Literal["steps", "samples", "tokens"] = option(
        "steps", "Sets the unit in which schedules, and their warm-up lengths, count."
    )
    batch_size: int = option(
        4, "Sets the global batch size: the number of samples in one step, over all ranks.", minimum=1
    )
    batch_tokens: int | None = option(
        None,
        "Fills each batch with up to this many tokens, and then `batch_size` is not used. A sample with "
        "more tokens forms a batch of its own.",
        minimum=1,
    )
    rampup: Rampup = option({}, "Raises the batch size gradually to `batch_size`.")
    precision: Literal["fp32", "fp64", "bf16", "fp16"] = option(
        "fp32",
        "Sets the floating-point precision. `bf16` and `fp16` use autocast with float32 weights, and `fp16` "
        "also uses loss scaling.",
    )
    tf32: bool = option(
        False, "Lets CUDA use TF32, with a 10-bit mantissa, for float32 matrix products and convolutions."
    )
    max_grad_norm: float | None = option(
        None, "Clips the global norm of the gradient to this value.", above=0
    )
    parameter_groups: list[ParameterGroup] = option(
        [], "Gives groups of parameters, selected by name, their own learning rate and weight decay."
    )
    final_weight_decay: float | None = option(
        None, "Moves the optimizer's weight decay to this value over the run.", minimum=0
    )
    weight_decay_curve: Literal["linear", "cosine"] = option(
        "linear", "Sets the curve along which the weight decay moves to `final_weight_decay`."
    )
    weighting: Literal["sample", "token", "label"] = option(
        "sample",
        "Chooses what has equal weight in the loss: each sample, each token, or each labelled entry.",
    )
    nan_skips: int = option(
        0, "Skips up to this many non-finite steps in a row before the run stops with an error.", minimum=0
    )
    ema_decay: float | None = option(
        None,
        "Keeps an exponential moving average (EMA) of the weights, with this decay per step.",
        above=0,
        below=1,
    )
    final_bias: Literal["set", "change"] | None = option(
        None,
        "Fits the output bias of each saved model to the training data at the end: `set` fits the labels, "
        "and `change` the model's errors.",
    )
    callbacks: list[Any] = option(
        [], "Lists callbacks by `_target_`: objects with a method `before_step` or `after_update`.", part=True
    )
    freeze: list[str] = option([], "Freezes the parameters that match these name patterns.")

    dropout: bool = option(True, "With false, sets the probability of torch's dropout layers to 0.")
    batch_statistics: bool = option(
        True, "With false, batch normalisation uses its running statistics in training too, and keeps them."
    )

    coupling: Literal["auto", "batch", "none"] = option(
        "auto",
        "Says whether a custom loss compares the samples of a batch with each other, as a contrastive loss "
        "does. `auto` tests that at the run's first start. `batch` always computes the loss over the whole "
        "batch. `none` skips the test, and calls a scalar loss once for each sample.",
        machine=True,
    )
    device: str = option(
        "auto",
        "Selects the device, such as `cpu` or `cuda`. `auto` takes the accelerator if there is one.",
        machine=True,
    )
    processes: int | Literal["auto"] = option(
        "auto",
        "Starts this many processes (ranks). `auto` starts one for each GPU that a batch can use, or one on "
        "a CPU.",
        minimum=1,
        machine=True,
    )
    zero_stage: Literal[0, 1, 2, 3] = option(
        0,
        "Sets the ZeRO stage. 0 is DDP, 1 shards the optimizer state, 2 also the gradients, and 3 also the "
        "weights. Stages 2 and 3 use FSDP2.",
        machine=True,
    )
    replicas: int = option(
        1,
        "Keeps this many copies of the sharded model (HSDP). It needs ZeRO stage 2 or 3.",
        minimum=1,
        machine=True,
    )
    tensor_parallel: int = option(
        1, "Splits the model's wide layers over this many ranks.", minimum=1, machine=True
    )
    context_parallel: int | Literal["auto"] = option(
        1,
        "Splits the points or tokens of each sample over this many ranks. For a language model, `auto` takes "
        "as few ranks in each step as its longest sample needs to fit `micro_batch_tokens`.",
        minimum=1,
        machine=True,
    )
    pipeline_parallel: int = option(
        1,
        "Splits the model's layers into this many pipeline stages, each on its own ranks.",
        minimum=1,
        machine=True,
    )
    pipeline_chunks: int = option(
        1,
        "Gives each pipeline rank this many smaller stages (interleaving). The ranks then idle less, but "
        "communicate more.",
        minimum=1,
        machine=True,
    )
    pipeline_split: list[int] | None = option(
        None,
        "Gives each stage this many modules of the model's `pipeline_plan`. With null, the stages get about "
        "equally many parameters.",
        minimum=1,
        machine=True,
    )
    expert_parallel: int = option(
        1, "Distributes the model's experts over this many data-parallel ranks.", minimum=1, machine=True
    )
    encoder_parallel: bool = option(
        False,
        "Runs the model's image encoder on all ranks, and distributes each batch's images over the ranks "
        "by their cost.",
        machine=True,
    )
    encoder_micro_batch_size: int | None = option(
        None,
        "With `encoder_parallel`, limits a rank to encoding this many images at once, and recomputes them in "
        "the backward pass. With null, a rank keeps the activations of all its images.",
        minimum=1,
        machine=True,
    )
    micro_batch_size: int | None = option(
        None,
        "Limits a rank to this many samples at once, to save memory. Gradients are accumulated over the "
        "micro-batches.",
        minimum=1,
        machine=True,
    )
    micro_batch_tokens: int | None = option(
        None,
        "Limits a rank to this many tokens at once: atoms, mesh points, grid cells or tokens of text.",
        minimum=1,
        machine=True,
    )
    balance: bool = option(
        False,
        "Balances the load: assigns the samples of a batch to the ranks by their cost, instead of in order.",
        machine=True,
    )
    blocks: list[str] = option(
        [],
        "Names further modules, such as `layers.*`, to treat as blocks besides the model's "
        "`repeated_blocks`. Each block is a unit of FSDP2 and of activation checkpointing.",
        machine=True,
    )
    activation_checkpointing: bool = option(
        False, "Recomputes the activations of each block in the backward pass, to save memory.", machine=True
    )
    workers: int | Literal["auto"] = option(
        "auto",
        "Loads data with this many worker processes for each rank. `auto` chooses from the cores and the "
        "batch size, and uses none when training on a CPU.",
        minimum=0,
        machine=True,
    )
    threads: int | None = option(
        None,
        "Uses this many CPU threads for each rank. With null, uses the cores that are free at the run's "
        "first start.",
        minimum=1,
        machine=True,
    )
    backend: str | None = option(
        None,
        "Selects the communication backend, such as `gloo` or `nccl`. With null, uses the device's default.",
        machine=True,
    )
    timeout_minutes: float = option(
        30.0,
        "Ends the run if no rank or loader worker makes progress for this many minutes.",
        above=0,
        machine=True,
    )
    requeue: bool = option(
        False,
        "Requeues the SLURM job after it has saved on a warning signal or at a time limit.",
        machine=True,
    )
    stop_at_step: int | None = option(
        None,
        "Saves a checkpoint and stops at this step. The schedule keeps its full length.",
        minimum=0,
        machine=True,
    )
    max_minutes: float | None = option(
        None, "Saves a checkpoint and stops after this many minutes.", above=0, machine=True
    )
    deterministic: bool = option(
        False, "Uses only deterministic kernels, whose results repeat bit for bit.", machine=True
    )
    compile: bool = option(False, "Compiles the model with `torch.compile`.", machine=True)
    compile_mode: CompileMode = option(
        "default",
        "Sets the `mode` of `torch.compile`. `reduce-overhead` and `max-autotune` run the training passes as "
        "CUDA graphs, except under FSDP2, and leave evaluation eager.",
        machine=True,
    )
    cudnn_attention: bool = option(
        False,
        "Lets torch use cuDNN's attention kernels. They build a plan for each new shape, so they suit only "
        "batches of one shape.",
        machine=True,
    )
    gc_every_steps: int | None = option(
        None,
        "Runs Python's garbage collector only every this many steps, so that all ranks pause together.",
        minimum=1,
        machine=True,
    )
    empty_cache_every_steps: int | None = option(
        None, "Releases the device's cached memory every this many steps.", minimum=1, machine=True
    )
    detect_anomaly: bool = option(
        False,
        "Finds the operation that produced a NaN gradient, with torch's anomaly detection. It is slow.",
        machine=True,
    )

    @property
    def captures_graphs(self) -> bool:
        """Whether `compile_mode` asks for CUDA graphs."""
        return self.compile_mode in ("reduce-overhead", "max-autotune")

    def degree(self, key: str) -> int:
        """Returns the value of one of the `MESH_KEYS`, where `auto` counts as 1."""
        return 1 if (value := getattr(self, key)) == "auto" else value

    @property
    def min_world_size(self) -> int:
        """The smallest number of processes for the device mesh. Any other must be a multiple of it."""
        # The ranks that share a sample's tokens can share the experts too.
        shared = math.gcd(self.degree("context_parallel"), self.expert_parallel)
        return math.prod(map(self.degree, MESH_KEYS)) // shared

    @property
    def places_parameters(self) -> bool:
        """Whether some parameters exist only on some of the ranks, as in a pipeline or with split experts."""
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
        if self.context_parallel == "auto" and self.micro_batch_tokens is None:
            raise OptionError(
                "context_parallel",
                "auto",
                "needs training.micro_batch_tokens, from which it chooses the number of ranks.",
            )
        if self.compile_mode != "default" and not self.compile:
            raise OptionError("compile_mode", self.compile_mode, "needs training.compile=true.")
        if self.encoder_micro_batch_size and not self.encoder_parallel:
            problem = "needs training.encoder_parallel=true. Give that, or set this key to null."
            raise OptionError("encoder_micro_batch_size", self.encoder_micro_batch_size, problem)
        if self.encoder_parallel and self.compile:
            raise OptionError("compile", "true", "does not go with encoder_parallel. Turn one of them off.")
        if self.processes != "auto":
            self.check_processes(self.processes)
        self._check_rampup()
        self._check_placement()

    def _check_placement(self) -> None:
        """Refuses what conflicts with pipeline or expert parallelism."""
        if self.pipeline_chunks > 1 and self.pipeline_parallel == 1:
            problem = "needs training.pipeline_parallel=2 or more. Give that, or set this key to 1."
            raise OptionError("pipeline_chunks", self.pipeline_chunks, problem)
        stages = self.pipeline_parallel * self.pipeline_chunks
        if self.pipeline_split is not None and len(self.pipeline_split) != stages:
            problem = f"needs a number for each of the pipeline_parallel × pipeline_chunks = {stages} stages."
            raise OptionError("pipeline_split", self.pipeline_split, problem)
        if self.compile and self.places_parameters:
            raise OptionError(
                "compile",
                "true",
                "cannot be combined with pipeline_parallel or expert_parallel. Set training.compile=false.",
            )
        if self.expert_parallel > 1 and self.replicas * self.tensor_parallel > 1:
            problem = "cannot be combined with replicas or tensor_parallel. Set those to 1."
            raise OptionError("expert_parallel", self.expert_parallel, problem)

    def check_processes(self, count: int) -> None:
        """Raises an `OptionError` if the device mesh does not fit `count` processes."""
        if count % self.min_world_size:
            names = " × ".join(key for key in MESH_KEYS if self.degree(key) > 1)
            problem = f"must be a multiple of {names} = {self.min_world_size}."
            raise OptionError("processes", count, problem)

    def _check_rampup(self) -> None:
        start = self.rampup.start
        if start is None:
            if self.rampup != Rampup():
                raise OptionError(
                    "rampup.start",
                    None,
                    "a ramp-up needs its first batch size. Give it, or leave out training.rampup.",
                )
        elif self.batch_tokens is not None:
            raise OptionError(
                "rampup.start",
                start,
                "a ramp-up counts samples, so it cannot be combined with training.batch_tokens. Unset one "
                "of them.",
            )
        elif start >= self.batch_size or (self.batch_size - start) % self.rampup.increment:
            problem = f"must be below training.batch_size={self.batch_size} by a multiple of the increment."
            raise OptionError("rampup.start", start, problem)
