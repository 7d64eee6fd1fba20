"""Optimizers and schedulers, written as a user would write their own."""

import itertools
import random
from collections import defaultdict, deque

import numpy as np
import torch
from torch.optim import Optimizer


def pairs(optimizer):
    return [(group, p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


class Corrected(Optimizer):
    """Counts its steps in an attribute, and in its groups."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.count = 0
        self.recent = deque(maxlen=2)
        self.register_step_pre_hook(self.advance)

    def advance(self, *_):
        self.count += 1

    def step(self):
        self.update()

    def update(self):
        self.recent.append(np.float64(1 / self.count))
        for group in self.param_groups:
            group["decay"] = 0.9 * group.get("decay", 1.0)
        for group, p in pairs(self):
            mean = self.state[p].setdefault("mean", torch.zeros_like(p)).lerp_(p.grad, 0.1)
            p -= group["lr"] * sum(self.recent) * mean / (1 - group["decay"])


class Elementwise(Corrected):
    """Keeps a tensor for each parameter outside `state`."""

    elementwise = True

    def step(self):
        # Once a `Corrected` has been built, torch makes its `step` run the hooks too.
        self.update()
        self.last = getattr(self, "last", {})
        for _, p in pairs(self):
            p -= 0.01 * self.last.get(id(p), 0)
            self.last[id(p)] = p.grad.clone()


class Lookahead(Optimizer):
    """Wraps Adam, shares its groups, and copies the weights when it is built. It never calls `__init__`."""

    def __init__(self, params, lr, k=4):
        self.inner = torch.optim.Adam(params, lr)
        self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults
        self.state = defaultdict(dict)
        self.slow = [[p.detach().clone() for p in group["params"]] for group in self.param_groups]
        self.k, self.count = k, 0

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % self.k == 0:
            for group, slow_weights in zip(self.param_groups, self.slow, strict=True):
                for p, slow in zip(group["params"], slow_weights, strict=True):
                    p.copy_(slow.lerp_(p, 0.5))


class RunningNorm:
    def __init__(self):
        self.value = 1.0


class Late(Optimizer):
    """Makes an object for each parameter and an inner optimizer, in its third step."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.count, self.inner = 0, None

    def step(self):
        self.count += 1
        if self.count == 3:
            self.inner = torch.optim.RMSprop([p for _, p in pairs(self)], 0.01)
        if self.inner:
            for _, p in pairs(self):
                norm = self.state[p].setdefault("norm", RunningNorm())
                norm.value = (norm.value + float(p.grad.norm())) / 2
                p.grad /= norm.value
            self.inner.step()


class Noisy(Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.torchs, self.pythons = torch.Generator().manual_seed(1), random.Random(2)
        self.numpys = np.random.default_rng(3), np.random.RandomState(4)

    def step(self):
        for group, p in pairs(self):
            shift = self.pythons.gauss() + self.numpys[0].normal() + self.numpys[1].normal()
            p -= group["lr"] * (
                p.grad + 0.1 * (torch.randn(p.shape, generator=self.torchs, dtype=p.dtype) + shift)
            )


class Normalised(Optimizer):
    """Divides by a running norm of all gradients."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "norm": 1.0})

    def step(self):
        norm = float(sum(p.grad.square().sum() for _, p in pairs(self)).sqrt())
        for group in self.param_groups:
            group["norm"] = (group["norm"] + norm) / 2
        for group, p in pairs(self):
            p -= group["lr"] * p.grad / group["norm"]


class ByPosition(Optimizer):
    """Keeps a number for each parameter, by its position."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.sums = [1.0] * len(self.param_groups[0]["params"])

    def step(self):
        for index, (group, p) in enumerate(pairs(self)):
            self.sums[index] += float(p.grad.square().sum())
            p -= group["lr"] * p.grad / self.sums[index]


class NotElementwise(ByPosition):
    elementwise = True


class InClosure(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        counter = itertools.count(1)
        self.next_count = lambda: next(counter)

    def step(self):
        count = self.next_count()
        for group, p in pairs(self):
            p -= group["lr"] * p.grad / count


class WithIterator(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.counter = itertools.count()


class OwnRate(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["lr"] *= 0.5


def reciprocal(step):
    return 1 / (1 + step)


class Halving(torch.optim.lr_scheduler.LRScheduler):
    """Has state of its own, and moves the weight decay too."""

    def __init__(self, optimizer, every):
        self.every, self.factor = every, 2.0
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch % self.every == 0:
            self.factor /= 2
            for group in self.optimizer.param_groups:
                group["weight_decay"] *= 3
        return [self.factor * rate for rate in self.base_lrs]


class Unseeded(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [random.random() * rate for rate in self.base_lrs]
