"""Measures the timers and norms inside an update."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from runner.config.monitoring import Diagnostics
from runner.contracts import Progress
from runner.parallel.devices import synchronise
from runner.parallel.model import ShardedModel
from runner.parallel.shards import local

_TIMERS_BY_LEVEL = (("step", "data"), ("gradients", "optimizer"), ("forward", "backward"))
"""The timers that each level of `diagnostics.timers` adds."""
_UNTIMED = nullcontext()


class UpdateDiagnostics:
    """Measures what `diagnostics.timers` and `diagnostics.norms` ask for.

    The update rule feeds it, and the `Monitor` reads it every `every_steps`. It never changes a result, and
    it costs nothing when these options are off.
    """

    def __init__(self, model: ShardedModel, options: Diagnostics, every_steps: int) -> None:
        self._model = model
        self._options = options
        self._every_steps = every_steps
        self._norm_metrics: dict[str, float] = {}
        self.seconds = {name: 0.0 for names in _TIMERS_BY_LEVEL[: options.timers + 1] for name in names}
        """The time on each active timer since the last log entry."""
        self.gradient_norms: dict[str, float] = {}
        """The gradient norm of each parameter, at the step that is about to be logged."""

    def timing(self, name: str) -> AbstractContextManager[None]:
        """Returns a context that adds its duration to the timer `name`, if that timer is active."""
        return self._timed(name) if name in self.seconds else _UNTIMED

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        synchronise(self._model.world.device)
        start = time.perf_counter()
        yield
        synchronise(self._model.world.device)
        self.seconds[name] += time.perf_counter() - start

    def record_norms(self, progress: Progress, gradients: Mapping[str, Tensor], loss_scale: float) -> None:
        """Measures the norms of the gradients and the weights, if this step will be logged.

        `gradients` are this rank's shards, before clipping and still multiplied by `loss_scale`. All ranks
        must call it.
        """
        step, model = progress.step + 1, self._model
        is_logged = step % self._every_steps == 0 or step == progress.total_steps
        if not (self._options.norms and is_logged):
            return
        self.gradient_norms = {name: norm / loss_scale for name, norm in model.norms(gradients).items()}
        weight_norms = model.norms({name: local(value).detach() for name, value in model.parameters.items()})
        squares: dict[str, float] = defaultdict(float)
        for kind, norms in (("grad_norm", self.gradient_norms), ("weight_norm", weight_norms)):
            for name, norm in norms.items():
                module = ".".join(name.split(".")[:-1][: self._options.norm_depth]) or name
                squares[f"{kind}/{module}"] += norm**2
        squares["weight_norm"] = sum(norm**2 for norm in weight_norms.values())
        self._norm_metrics = {name: square**0.5 for name, square in squares.items()}
        self._norm_metrics["grad_zeros"] = round(model.world.sum(model.count_zeros(gradients)).item())

    def take_metrics(self, num_steps: int) -> dict[str, float]:
        """Returns the norms and times of the last `num_steps` steps, and resets them. All ranks must call it.

        `time/NAME_ms` is the mean time per step on the slowest rank. With several ranks, `time/NAME_ms_min`
        is that of the fastest.
        """
        world = self._model.world
        milliseconds = [1e3 * seconds / num_steps for seconds in self.seconds.values()]
        # The maximum of the negated times gives the minimum, in the same all-reduce.
        maxima = world.host.max(milliseconds + [-value for value in milliseconds])
        metrics = self._norm_metrics
        for name, slowest in zip(self.seconds, maxima, strict=False):
            metrics[f"time/{name}_ms"] = slowest
        if world.size > 1:
            for name, negated in zip(self.seconds, maxima[len(milliseconds) :], strict=True):
                metrics[f"time/{name}_ms_min"] = -negated
        self._norm_metrics = {}
        self.seconds = dict.fromkeys(self.seconds, 0.0)
        return metrics
