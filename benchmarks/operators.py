"""The error of a roll-out on neuraloperator's Burgers files: ours, and that of its FNO in the same time.

The peer gets a bare loop over tensors in memory for as long as our updates took, with their loading.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from measure import measured, print_header, print_row, script
from peers import install


def peer(seconds, train, test, seed):
    """The best recipe known for it: the change in units of its deviation, AdamW, a cosine schedule."""
    import torch
    from neuralop.models import FNO

    torch.manual_seed(seed)
    frames, truth = (torch.load(path, weights_only=True)["y"].float() for path in (train, test))
    given, wanted = (each.flatten(0, 1)[:, None] for each in (frames[:, :-1], frames[:, 1:]))
    mean, spread, change = given.mean(), given.std(), (wanted - given).std()
    network = FNO(n_modes=(16,), in_channels=1, out_channels=1, hidden_channels=24, n_layers=3)

    def step(u):
        return u + change * network((u - mean) / spread)

    optimizer, start = torch.optim.AdamW(network.parameters(), weight_decay=0), time.perf_counter()
    while (done := (time.perf_counter() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 2e-2 * min(done / 0.05, (1 + math.cos(math.pi * done)) / 2)
        rows = torch.randint(len(given), (32,))
        optimizer.zero_grad()
        ((step(given[rows]) - wanted[rows]).norm(dim=2) / wanted[rows].norm(dim=2)).mean().backward()
        optimizer.step()
    with torch.no_grad():
        states = [truth[:, :1]]
        for _ in range(truth.shape[1] - 1):
            states.append(step(states[-1]))
    errors = (torch.cat(states, 1) - truth)[:, 1:].norm(dim=(1, 2)) / truth[:, 1:].norm(dim=(1, 2))
    return {"error": errors.mean().item()}


def ours(train, test, seed):
    with tempfile.TemporaryDirectory() as run:
        keys = ["experiment=burgers", "data=trajectories", f"data.train={train}", f"data.val={test}"]
        start = time.perf_counter()
        measured([sys.executable, "-m", "runner", *keys, f"seed={seed}", f"run_dir={run}"])
        summary = json.loads(Path(run, "summary.json").read_text())
    updates = summary["seconds_per_step"] * summary["step"]
    return summary["val"]["rollout/rel_l2"], updates, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with burgers_train_16.pt and burgers_test_16.pt")
    parser.add_argument("--environment", type=Path, default=Path(".venv-peers"), help="where the peers go")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    python, rows = install(arguments.environment.resolve()), []
    files = [arguments.folder.resolve() / f"burgers_{split}_16.pt" for split in ("train", "test")]
    print_header("Seed", "Runner", "neuraloperator", "Updates (s)", "Our command (s)")
    for seed in range(arguments.seeds):
        error, updates, whole = ours(*files, seed)
        rows.append(
            (error, script(python, "operators.py", "peer", updates, *files, seed)["error"], updates, whole)
        )
        print_row(seed, *rows[-1])
    print_row("median", *map(median, zip(*rows, strict=True)))


if __name__ == "__main__":
    if sys.argv[1:2] == ["peer"]:
        print(json.dumps(peer(float(sys.argv[2]), *sys.argv[3:5], int(sys.argv[5]))))
    else:
        main()
