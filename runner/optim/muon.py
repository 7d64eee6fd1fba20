"""AdaMuon and HybridMuon: orthogonalised momentum for matrices, Adam for the rest.

Both work on whole tensors. Under sharding each tensor is brought to one rank, which alone updates it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from runner.base.patterns import matches, select
from runner.config.options import OptionError
from runner.optim.newton_schulz import POLAR_EXPRESS, POLISHED, QUINTIC, orthogonalise
from runner.optim.options import AdaMuonOptions, HybridMuonOptions, MuonOptions

Route = str | tuple[int, int, int]
"""`adam`, `adamw`, or the view (matrices, m, n) in which a tensor is orthogonalised."""


_LARGE_ENTRIES = 1 << 18
"""Joining a larger tensor with others would cost more in copies than it saves in launches."""


class Matrices:
    """Parameters on the Muon route that have one shape, joined. The tensors are (matrices, m, n)."""

    def __init__(self, parameters: list[Any], states: list[dict[str, Tensor]], routes: list[Any]) -> None:
        self.parameters, self._states, self._counts = parameters, states, [route[0] for route in routes]
        self.gradient = _joined([p.grad.reshape(route) for p, route in zip(parameters, routes, strict=True)])
        self.momentum = self.read("momentum", routes[0][1:])

    def read(self, slot: str, shape: Sequence[int], start: float = 0) -> Tensor:
        """(matrices, *shape) from the parameters' states. Change it in place, and then `write` it."""
        for state, count in zip(self._states, self._counts, strict=True):
            if slot not in state:
                state[slot] = self.gradient.new_full((count, *shape), start)
        return _joined([state[slot] for state in self._states])

    def write(self, slot: str, values: Tensor) -> None:
        if len(self._states) > 1:
            torch._foreach_copy_([state[slot] for state in self._states], list(values.split(self._counts)))

    def add_to_parameters(self, direction: Tensor, alpha: float) -> None:
        parts = direction.contiguous().split(self._counts)
        steps = [part.view(parameter.shape) for part, parameter in zip(parts, self.parameters, strict=True)]
        torch._foreach_add_(self.parameters, steps, alpha=alpha)


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


def _one_matrix(shape: Sequence[int]) -> Route:
    return (1, shape[0], math.prod(shape[1:]))


class Muon(torch.optim.Optimizer):
    """Takes named parameters, as from `model.named_parameters()`, since names decide the routes."""

    adam_eps: ClassVar[float]

    def __init__(self, params: ParamsT, lr: float, options: MuonOptions) -> None:
        betas = (options.adam_beta1, options.adam_beta2)
        super().__init__(
            params, {"lr": lr, "betas": betas, "weight_decay": options.weight_decay, "fused": True}
        )
        self.options = options
        self._routes: dict[Tensor, Route] = {}
        for group in self.param_groups:
            if "param_names" not in group:
                raise ValueError(f"{type(self).__name__} routes by name: pass model.named_parameters().")
            for name, parameter in zip(group["param_names"], group["params"], strict=True):
                self._routes[parameter] = self._route(name, parameter.shape)

    def routes(self) -> dict[str, Route]:
        """Each parameter's route. Refuses a pattern that matches none of them."""
        routes = {
            name: self._routes[parameter]
            for group in self.param_groups
            for name, parameter in zip(group["param_names"], group["params"], strict=True)
        }
        for pattern in self.options.routes:
            select(routes, pattern, "optimizer.routes")
        return routes

    def _route(self, name: str, shape: torch.Size) -> Route:
        for pattern, route in self.options.routes.items():
            if matches(name, pattern):
                if route == "muon" and len(shape) < 2:
                    problem = f"{name} has shape {tuple(shape)}, which is no matrix. Narrow the pattern."
                    raise OptionError(f"optimizer.routes.{pattern}", route, problem)
                return _one_matrix(shape) if route == "muon" else route
        return self._default_route(name, shape)

    def _default_route(self, name: str, shape: torch.Size) -> Route:
        raise NotImplementedError

    def _directions(self, batches: list[Matrices], lookaheads: list[Tensor], half: bool) -> list[Tensor]:
        """The step of each batch, before the rate and the shape factor."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            active = [parameter for parameter in group["params"] if parameter.grad is not None]
            self._step_adam([p for p in active if self._routes[p] == "adam"], group, 0.0)
            self._step_adam([p for p in active if self._routes[p] == "adamw"], group, group["weight_decay"])
            self._step_muon([p for p in active if isinstance(self._routes[p], tuple)], group)
        return loss

    def _step_adam(self, parameters: list[Any], group: Mapping[str, Any], weight_decay: float) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adam(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"] / self.options.lr_adjust if self.options.lr_adjust > 0 else group["lr"],
            weight_decay=weight_decay,
            eps=self.adam_eps,
            maximize=False,
        )

    def _step_muon(self, parameters: list[Any], group: Mapping[str, Any]) -> None:
        if not parameters:
            return
        by_shape = defaultdict(list)
        for number, parameter in enumerate(parameters):
            apart = number if parameter.numel() > _LARGE_ENTRIES else None
            by_shape[self._routes[parameter][1:], parameter.dtype, apart].append(parameter)
        batches = [
            Matrices(members, [self.state[p] for p in members], [self._routes[p] for p in members])
            for members in by_shape.values()
        ]
        momenta, gradients = [batch.momentum for batch in batches], [batch.gradient for batch in batches]
        torch._foreach_lerp_(momenta, gradients, 1 - self.options.momentum)
        lookaheads = list(torch._foreach_lerp(gradients, momenta, self.options.momentum))
        directions = self._directions(batches, lookaheads, self._iterates_in_half(parameters[0]))
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        for batch, direction in zip(batches, directions, strict=True):
            batch.write("momentum", batch.momentum)
            batch.add_to_parameters(direction, -group["lr"] * self._shape_factor(*direction.shape[1:]))

    def _shape_factor(self, rows: int, columns: int) -> float:
        if self.options.lr_adjust > 0:
            return math.sqrt(max(1, rows / columns))
        return self.options.lr_adjust_coeff * math.sqrt(max(rows, columns))

    def _iterates_in_half(self, parameter: Tensor) -> bool:
        if self.options.iteration_precision == "auto":
            # Most CPUs emulate half precision, at over ten times the cost.
            return not parameter.is_cpu and parameter.dtype != torch.float64
        return self.options.iteration_precision == "half"


class AdaMuon(Muon):
    """arXiv:2507.11005: the sign of the momentum, orthogonalised, over its running RMS."""

    adam_eps = 1e-8

    def __init__(self, params: ParamsT, lr: float = 1e-3, **options: Any) -> None:
        super().__init__(params, lr, AdaMuonOptions.parse(options))

    def _default_route(self, name: str, shape: torch.Size) -> Route:
        return _one_matrix(shape) if len(shape) >= 2 else "adam"

    def _directions(self, batches: list[Matrices], lookaheads: list[Tensor], half: bool) -> list[Tensor]:
        torch._foreach_sign_(lookaheads)
        directions = orthogonalise(lookaheads, [QUINTIC] * len(lookaheads), half)
        seconds = [batch.read("second_moment", batch.gradient.shape[1:]) for batch in batches]
        torch._foreach_mul_(seconds, self.options.momentum)
        torch._foreach_addcmul_(seconds, directions, directions, value=1 - self.options.momentum)
        for batch, direction, second in zip(batches, directions, seconds, strict=True):
            batch.write("second_moment", second)
            direction /= second.sqrt().add_(1e-8)
            norm = torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True)
            direction *= 0.2 * math.sqrt(direction[0].numel()) / (norm + 1e-8)
        return directions


class HybridMuon(Muon):
    """DeePMD-kit's Muon, with routes by name and shape, and Magma damping (after arXiv:2602.15322)."""

    adam_eps = 1e-20
    options: HybridMuonOptions

    def __init__(self, params: ParamsT, lr: float = 1e-3, **options: Any) -> None:
        super().__init__(params, lr, HybridMuonOptions.parse(options))

    def _default_route(self, name: str, shape: torch.Size) -> Route:
        leaf = next((part for part in reversed(name.lower().split(".")) if not part.isdigit()), "")
        axes = [length for length in shape if length != 1]
        if leaf == "b" or "bias" in leaf or leaf.startswith("adam_"):
            return "adam"
        if leaf.startswith("adamw_") or (len(axes) > 2 and self.options.muon_mode == "2d"):
            return "adamw"
        if len(axes) < 2:
            return "adam"
        if self.options.muon_mode == "flat":
            return (1, math.prod(axes[:-1]), axes[-1])
        return (math.prod(axes[:-2]), axes[-2], axes[-1])

    def _directions(self, batches: list[Matrices], lookaheads: list[Tensor], half: bool) -> list[Tensor]:
        iterations = [
            POLAR_EXPRESS if self.options.enable_gram and stack.shape[1] != stack.shape[2] else POLISHED
            for stack in lookaheads
        ]
        directions = orthogonalise(lookaheads, iterations, half)
        if self.options.magma_muon:
            for direction, damping in zip(directions, self._dampings(batches), strict=True):
                direction *= damping[:, None, None]
        return directions

    def _dampings(self, batches: list[Matrices]) -> Sequence[Tensor]:
        """For each batch, (matrices,) factors in [0.1, 1]."""
        scores = [batch.read("magma_score", (), start=0.5) for batch in batches]
        overlap = torch.cat([(batch.momentum * batch.gradient).sum((1, 2)) for batch in batches])
        norms = torch.cat([torch.linalg.matrix_norm(batch.momentum) for batch in batches])
        norms *= torch.cat([torch.linalg.matrix_norm(batch.gradient) for batch in batches])
        cosine = (overlap / norms.clamp_min(1e-12)).clamp(-1, 1)
        score = torch.cat(scores).lerp_(0.5 + torch.tanh(cosine / 4) / (2 * math.tanh(0.25)), 0.1)
        counts = [len(entry) for entry in scores]
        torch._foreach_copy_(scores, list(score.split(counts)))
        for batch, own in zip(batches, scores, strict=True):
            batch.write("magma_score", own)
        return (0.1 + 0.9 * score).split(counts)
