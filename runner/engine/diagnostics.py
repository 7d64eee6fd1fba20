"""Measurements from inside an update. They only read, and cost nothing when they are off."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from runner.config.settings import Diagnostics
from runner.contracts import Progress
from runner.parallel.devices import synchronise
from runner.parallel.model import ShardedModel
from runner.parallel.shards import local

_TIMERS = (("step", "data"), ("gradients", "optimizer"), ("forward", "backward"))
_UNTIMED = nullcontext()


class UpdateDiagnostics:
    def __init__(self, model: ShardedModel, options: Diagnostics, every_steps: int) -> None:
        self._model, self._options, self._every_steps = model, options, every_steps
        self.seconds = {name: 0.0 for names in _TIMERS[: options.timers + 1] for name in names}
        self._norms: dict[str, float] = {}
        self.gradient_norms: dict[str, float] = {}
        """By tensor, at the last logged step."""

    def timing(self, name: str) -> AbstractContextManager[None]:
        return self._timed(name) if name in self.seconds else _UNTIMED

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        synchronise(self._model.world.device)
        start = time.perf_counter()
        yield
        synchronise(self._model.world.device)
        self.seconds[name] += time.perf_counter() - start

    def gradients(self, progress: Progress, shards: Mapping[str, Tensor], scale: float) -> None:
        """Sees them before clipping, still times the loss `scale`. Collective."""
        step, model = progress.step + 1, self._model
        if not self._options.norms or (step % self._every_steps and step != progress.total_steps):
            return
        weights = {name: local(parameter).detach() for name, parameter in model.parameters.items()}
        self.gradient_norms = {name: norm / scale for name, norm in model.norms(shards).items()}
        norms = {"grad_norm": self.gradient_norms, "weight_norm": model.norms(weights)}
        totals: dict[str, float] = defaultdict(float)
        for kind, by_name in norms.items():
            for name, norm in by_name.items():
                module = ".".join(name.split(".")[:-1][: self._options.norm_depth]) or name
                totals[f"{kind}/{module}"] += norm**2
        totals["weight_norm"] = sum(norm**2 for norm in norms["weight_norm"].values())
        zeros = model.world.sum(model.count_zeros(shards)).item()
        self._norms = {name: total**0.5 for name, total in totals.items()} | {"grad_zeros": round(zeros)}

    def take(self, num_steps: int) -> dict[str, float]:
        """The norms, and the milliseconds a step of the slowest and of the fastest rank. Collective."""
        milliseconds = [1e3 * seconds / num_steps for seconds in self.seconds.values()]
        extremes = self._model.world.host.max(milliseconds + [-value for value in milliseconds])
        values = {f"time/{name}_ms": most for name, most in zip(self.seconds, extremes, strict=False)}
        if self._model.world.size > 1:
            least = extremes[len(milliseconds) :]
            values |= {f"time/{name}_ms_min": -value for name, value in zip(self.seconds, least, strict=True)}
        norms, self._norms, self.seconds = self._norms, {}, dict.fromkeys(self.seconds, 0.0)
        return norms | values
