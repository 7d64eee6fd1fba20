"""AdaMuon and HybridMuon: orthogonalised momentum for matrices, Adam for the rest.

Both work on whole tensors. Under sharding each tensor is brought to one rank, which alone updates it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from runner.base.options import OptionError
from runner.base.patterns import matches, select
from runner.optim.newton_schulz import POLAR_EXPRESS, POLISHED, QUINTIC, orthogonalise
from runner.optim.options import AdaMuonOptions, HybridMuonOptions, MuonOptions

Route = str | tuple[int, int, int]
"""`adam`, `adamw`, or the view (matrices, m, n) in which a tensor is orthogonalised."""


class Matrices(NamedTuple):
    """One parameter on the Muon route. The tensors are (matrices, m, n)."""

    gradient: Tensor
    momentum: Tensor
    lookahead: Tensor
    state: dict[str, Tensor]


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

    def _directions(self, matrices: Sequence[Matrices], half: bool) -> list[Tensor]:
        """The step of each parameter, before the rate and the shape factor."""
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
                state["exp_avg"], state["exp_avg_sq"] = (
                    torch.zeros_like(parameter),
                    torch.zeros_like(parameter),
                )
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
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["momentum"] = parameter.new_zeros(self._routes[parameter])
        momenta = [state["momentum"] for state in states]
        gradients = [parameter.grad.reshape(self._routes[parameter]) for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - self.options.momentum)
        lookaheads = torch._foreach_lerp(gradients, momenta, self.options.momentum)
        matrices = list(map(Matrices, gradients, momenta, lookaheads, states))
        directions = self._directions(matrices, self._iterates_in_half(parameters[0]))
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        for parameter, direction in zip(parameters, directions, strict=True):
            factor = self._shape_factor(*direction.shape[1:])
            parameter.add_(direction.reshape(parameter.shape), alpha=-group["lr"] * factor)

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

    def _directions(self, matrices: Sequence[Matrices], half: bool) -> list[Tensor]:
        signs = [matrix.lookahead.sign_() for matrix in matrices]
        directions = orthogonalise(signs, [QUINTIC] * len(signs), half)
        momentum = self.options.momentum
        for matrix, direction in zip(matrices, directions, strict=True):
            if "second_moment" not in matrix.state:
                matrix.state["second_moment"] = torch.zeros_like(matrix.momentum)
            second = matrix.state["second_moment"].mul_(momentum)
            direction /= second.addcmul_(direction, direction, value=1 - momentum).sqrt().add_(1e-8)
            direction *= 0.2 * math.sqrt(direction.numel()) / (torch.linalg.vector_norm(direction) + 1e-8)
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

    def _directions(self, matrices: Sequence[Matrices], half: bool) -> list[Tensor]:
        lookaheads = [matrix.lookahead for matrix in matrices]
        iterations = [
            POLAR_EXPRESS if self.options.enable_gram and stack.shape[1] != stack.shape[2] else POLISHED
            for stack in lookaheads
        ]
        directions = orthogonalise(lookaheads, iterations, half)
        if self.options.magma_muon:
            for direction, damping in zip(directions, self._dampings(matrices), strict=True):
                direction *= damping[:, None, None]
        return directions

    def _dampings(self, matrices: Sequence[Matrices]) -> Sequence[Tensor]:
        """For each parameter, (matrices,) factors in [0.1, 1]."""
        for matrix in matrices:
            if "magma_score" not in matrix.state:
                matrix.state["magma_score"] = matrix.momentum.new_full((len(matrix.momentum),), 0.5)
        scores = [matrix.state["magma_score"] for matrix in matrices]
        overlap = torch.cat([(matrix.momentum * matrix.gradient).sum((1, 2)) for matrix in matrices])
        norms = torch.cat([torch.linalg.matrix_norm(matrix.momentum) for matrix in matrices])
        norms *= torch.cat([torch.linalg.matrix_norm(matrix.gradient) for matrix in matrices])
        cosine = (overlap / norms.clamp_min(1e-12)).clamp(-1, 1)
        score = torch.cat(scores).lerp_(0.5 + torch.tanh(cosine / 4) / (2 * math.tanh(0.25)), 0.1)
        counts = [len(entry) for entry in scores]
        torch._foreach_copy_(scores, list(score.split(counts)))
        return (0.1 + 0.9 * score).split(counts)
