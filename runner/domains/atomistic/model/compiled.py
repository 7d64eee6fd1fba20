"""Runs a potential's training pass under `torch.compile`.

A compiled function can be differentiated only once, and training on forces takes two derivatives. So the
first, by the pair vectors, is traced into the graph, which leaves only the one by the weights outside.
"""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import config as dynamo_config
from torch._dynamo.exc import TorchDynamoException
from torch._functorch import config as autograd_config
from torch._inductor.compile_fx import compile_fx
from torch.fx.experimental import _config as shape_config

from runner.domains.atomistic.graph import BatchGraph, Tensors
from runner.domains.precision import full_precision

log = logging.getLogger(__name__)

MAX_GRAPHS = 8
"""Sizes are symbolic, but a size of 0 or 1, or another table, needs its own graph, and each takes minutes."""

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
"""The relative differences from the eager pass that rounding explains."""

Outputs = tuple[Tensor, Tensor | None]
"""The (centres, width) fitted values and, if wanted, the (3, pairs) gradient of their sum in eV/Å."""


# Dynamo refuses these two, but the tracer behind it runs autograd itself and records what they do.
@torch.compiler.allow_in_graph
def _watched(vectors: Tensor) -> Tensor:
    return vectors.detach().requires_grad_()


@torch.compiler.allow_in_graph
def _pair_gradient(fitted: Tensor, vectors: Tensor) -> Tensor:
    return torch.autograd.grad(fitted.sum(), vectors, create_graph=True)[0]


def _evaluate(model: Any, graph: BatchGraph, differentiate: bool) -> Outputs:
    """Returns the model's atomic outputs and their gradient. This is the function that is compiled."""
    vectors = _watched(graph.vectors) if differentiate else graph.vectors
    # The shortcuts keep state between passes, which a traced graph cannot.
    fitted = model.outputs_with_wall(graph, vectors, shortcuts=not torch.compiler.is_compiling())
    with full_precision(vectors):
        return fitted, _pair_gradient(fitted, vectors) if differentiate else None


@contextmanager
def _settings(may_compile: bool) -> Iterator[None]:
    """Configures the compiler for one call. Unless it `may_compile`, a new graph runs eagerly."""
    with (
        # DDP's splitting would part the energy from its gradient. All models share Dynamo's own limit.
        dynamo_config.patch(optimize_ddp=False, specialize_float=True, recompile_limit=256),
        autograd_config.patch(backward_pass_autocast="off"),
        # Sizes that are equal in the first batch need not stay so.
        shape_config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        torch.compiler.set_stance("default" if may_compile else "eager_on_recompile"),
    ):
        yield


def _fingerprint(outputs: Outputs, weights: Tensors) -> Tensors:
    """Returns the outputs, and the weights' gradients of a fixed random sum over them."""
    generator = torch.Generator().manual_seed(0)
    given = [values for values in outputs if values is not None]
    found = dict(zip(("atomic outputs", "pair gradients"), map(Tensor.detach, given), strict=False))
    probes = [torch.randn(values.shape, generator=generator).to(values) for values in given]
    with full_precision(given[0]):
        gradients = torch.autograd.grad(given, list(weights.values()), probes, materialize_grads=True)
    return found | {f"the gradient of {name}": g for name, g in zip(weights, gradients, strict=True)}


class CompiledPass:
    """Compiles a model's pass.

    It compares each new graph with eager on its first batch, and gives up for good if they differ.
    """

    def __init__(self, mode: str) -> None:
        self._options = torch._inductor.list_mode_options(mode, dynamic=True)
        self.num_graphs = 0
        self.has_failed = False
        self._num_checked = 0
        self._said: set[str] = set()
        self._function = torch.compile(_evaluate, backend=self._compile, dynamic=True, fullgraph=True)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Makes a copy of a compiled model eager, as `nn.Module.compile` does."""
        return type(None), ()

    def __call__(self, model: Any, graph: BatchGraph, derivatives: Collection[str]) -> Outputs | None:
        """Runs the compiled pass of an `AtomicModel`. Returns None if this batch is left to the eager one."""
        if self.has_failed:
            return None
        if "hessian" in derivatives:
            self._warn("batches with Hessians run eagerly, as their second derivative cannot be traced")
            return None
        # Every value of a float would get a graph of its own.
        arguments = model, graph._replace(min_distance=float("inf"), closest=None), bool(derivatives)
        try:
            with _settings(may_compile=self.num_graphs < MAX_GRAPHS):
                outputs = self._function(*arguments)
                if self._num_checked == self.num_graphs:
                    return outputs
                if (problem := self._check(outputs, *arguments)) is None:
                    return self._function(*arguments)
        except TorchDynamoException as error:
            problem = f"it cannot be compiled ({type(error).__name__}: {str(error).strip()[:300]})"
        self.has_failed = True
        self._warn(f"the potential runs eagerly from here on, as {problem}")
        return None

    def _compile(self, traced: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.num_graphs += 1
        log.info(
            "training.compile: compiling graph %d of the potential, which takes a while.", self.num_graphs
        )
        if self.num_graphs == MAX_GRAPHS:
            self._warn(f"batches that fit none of the first {MAX_GRAPHS} graphs will run eagerly")
        return compile_fx(traced, inputs, config_patches=self._options)  # type: ignore[return-value]

    def _check(self, outputs: Outputs, model: Any, graph: BatchGraph, differentiate: bool) -> str | None:
        """Compares the newest graph's outputs and gradients with eager, and returns any problem."""
        self._num_checked = self.num_graphs
        weights: Tensors = {name: p for name, p in model.named_parameters() if p.requires_grad}
        device, dtype = graph.vectors.device.type, graph.vectors.dtype
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        elif dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest":
            dtype = torch.float16  # TF32 has as many digits.
        ours = _fingerprint(outputs, weights)
        for name, eager in _fingerprint(_evaluate(model, graph, differentiate), weights).items():
            error, size = float((ours[name] - eager).norm()), float(eager.norm())
            if not error <= TOLERANCES[dtype] * size:
                return f"it differs from eager in {name} (by {error:.2g} in {size:.2g})"
        return None

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("training.compile: %s.", message)
