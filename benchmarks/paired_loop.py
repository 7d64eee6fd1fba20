"""A callback that runs a bare PyTorch loop between the real command's steps, to show the engine's own cost.

Two processes differ by more than that cost, so both loops take turns in one, with the same weights.
"""

import copy
import time

import numpy as np
import torch

from runner.domains.pde import Darcy

TURN_STEPS = 10


class PairedLoop:
    def __init__(self):
        samples = Darcy().train.read(range(4))
        self.x = torch.tensor(np.stack([sample.x for sample in samples]), dtype=torch.float32)
        self.y = torch.tensor(np.stack([sample.y for sample in samples]), dtype=torch.float32)
        self.model = self.optimizer = self.handed_back = None

    def after_update(self, model, progress, outcome):
        if (progress.step + 1) % TURN_STEPS:
            return None
        taken_over, is_warm = time.perf_counter(), self.model is not None
        if not is_warm:
            self.model = copy.deepcopy(model)
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.model.load_state_dict(model.state_dict())
        start = time.perf_counter()
        for _ in range(TURN_STEPS):
            self.step()
        previous, self.handed_back = self.handed_back, time.perf_counter()
        if not is_warm:
            return None
        return {
            "engine": (taken_over - previous) / TURN_STEPS,
            "bare": (self.handed_back - start) / TURN_STEPS,
        }

    @torch.enable_grad()
    def step(self):
        error = (self.model(self.x) - self.y).flatten(1)
        (error.norm(dim=1) / self.y.flatten(1).norm(dim=1)).mean().backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
