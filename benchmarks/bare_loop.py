"""Times a plain PyTorch loop over a finished run's model and batches. usage: bare_loop.py RUN STEPS

The batches are on the device beforehand, and there are no guards, schedule or logs. The last line is JSON.
"""

import json
import sys
import time
from itertools import cycle, islice

import torch

from runner.base.signals import SignalWatch
from runner.config.check import check_config
from runner.contracts import Progress
from runner.data.plan import Cursor
from runner.jobs import models
from runner.jobs.context import Context
from runner.jobs.recipes import prepare_recipe
from runner.jobs.statistics import CachedStatistics
from runner.jobs.workload import build_workload
from runner.parallel import devices
from runner.parallel.transfer import move
from runner.parallel.world import World
from runner.store.stored_run import StoredRun


def rebuild(run):
    """A run's context on one device, its workload, and a new model."""
    settings = check_config(StoredRun(run).config)
    device = devices.claim_device(settings.training.device, 0)
    context = Context(settings, World(device=device), SignalWatch(), time.time())
    workload = build_workload(context)
    statistics = CachedStatistics(context, workload.watch, may_write=False)
    recipe = prepare_recipe(settings, workload.members, statistics, {})
    model, _ = models.build_module(context, workload.members, recipe, {})
    return context, workload, model.to(device)


if __name__ == "__main__":
    (context, workload, model), steps = rebuild(sys.argv[1]), int(sys.argv[2])
    settings, device, task = context.settings, context.world.device, workload.members[""].task
    training = settings.training
    devices.keep_freed_memory(device)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = training.tf32
    loaded = workload.loader(context).training_batches(workload.plan(settings), Cursor(), min(steps, 16))
    batches = [(move(each.micro_batches[0].batch, device), each.micro_batches[0].counts) for each in loaded]
    weights = task.loss_weights(Progress(step=0, total_steps=steps, lr_ratio=1, source="", update_key=0))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    forward = torch.autocast(device.type, torch.bfloat16, enabled=training.precision == "bf16")(model)

    def step(batch, counts):
        sums = task.loss_sums(forward, batch)
        sum(weights[term] / counts[term] * sums[term] for term in sums if counts.get(term)).backward()
        if training.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), training.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()

    step(*batches[0])
    devices.synchronise(device)
    start = time.perf_counter()
    for batch_and_counts in islice(cycle(batches), steps - 1):
        step(*batch_and_counts)
    devices.synchronise(device)
    print(json.dumps({"step": (time.perf_counter() - start) / (steps - 1)}))
