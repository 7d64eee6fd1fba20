"""Times one peer's training, inside the peers' environment. usage: peer_step.py CASE STEPS WATER DEVICE

The last line is JSON. PhysicsNeMo and Aurora get a bare loop over tensors in memory, which favours them;
DeePMD-kit runs through its own trainer, without its neighbour scan.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import psutil
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

TRANSOLVERS = {
    "darcy": (16, {"n_layers": 3, "n_hidden": 32, "n_head": 4, "slice_num": 8, "mlp_ratio": 2}),
    "darcy85": (85, {"n_layers": 4, "n_hidden": 128, "n_head": 4, "slice_num": 64, "mlp_ratio": 4}),
}
BATCH = 4
STOCK_REPFLOW = {
    **{"n_dim": 128, "e_dim": 64, "a_dim": 32, "nlayers": 6, "axis_neuron": 4},
    **{"e_rcut": 6.0, "e_rcut_smth": 5.3, "e_sel": 120, "a_rcut": 4.0, "a_rcut_smth": 3.5, "a_sel": 30},
    **{"a_compress_rate": 1, "a_compress_e_rate": 2, "a_compress_use_split": True},
    **{"smooth_edge_update": True, "edge_init_use_dist": True, "use_exp_switch": True},
}


def without_timm():
    """timm needs torchvision, which a CPU build of torch lacks. The timed models compute nothing with it."""

    def repeated(count):
        return lambda value: tuple(value) if isinstance(value, tuple | list) else (value,) * count

    layers = dict.fromkeys(("DropPath", "RmsNorm", "Attention", "SwinTransformerStage"), torch.nn.Identity)
    helpers = {
        "to_2tuple": repeated(2),
        "to_3tuple": repeated(3),
        "trunc_normal_": torch.nn.init.trunc_normal_,
    }
    parts = ("layers", "layers.helpers", "layers.attention", "models")
    for name in ("", *parts, "models.vision_transformer", "models.swin_transformer"):
        stand_in = MagicMock(__version__="1.0.0", __spec__=None, **layers, **helpers)
        sys.modules[f"timm.{name}".rstrip(".")] = stand_in


def descend(model, loss, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def physicsnemo(case, steps, device):
    without_timm()
    from physicsnemo.models.transolver import Transolver

    side, sizes = TRANSOLVERS[case]
    model = Transolver(1, 1, embedding_dim=2, structured_shape=(side, side), use_te=False, **sizes)
    field, target = torch.randn(2, BATCH, side**2, 1, device=device)
    positions = torch.rand(BATCH, side**2, 2, device=device)

    def loss():
        error = model(fx=field, embedding=positions) - target
        return (error.norm(dim=(1, 2)) / target.norm(dim=(1, 2))).mean()

    descend(model.to(device), loss, steps)


def tiny_aurora(**options):
    from aurora import Aurora

    sizes = {"embed_dim": 32, "num_heads": 2, "window_size": (2, 4, 4), "patch_size": 4, "latent_levels": 4}
    sizes |= {"encoder_depths": (2, 2), "encoder_num_heads": (2, 4)}
    sizes |= {"decoder_depths": (2, 2), "decoder_num_heads": (4, 2)}
    # It cannot run without a static and an atmospheric variable.
    return Aurora(
        surf_vars=("2t",), static_vars=("lsm",), atmos_vars=("t",), use_lora=False, **sizes, **options
    )


def aurora(steps, device):
    without_timm()
    from aurora import Batch, Metadata

    model = tiny_aurora()
    place = {
        "lat": torch.linspace(58, 50.25, 32),
        "lon": torch.linspace(10, 21.75, 48),
        "atmos_levels": (850,),
    }
    metadata = Metadata(**place, time=(datetime(2019, 3, 1, tzinfo=UTC),) * BATCH)
    fields = 280 + torch.randn(BATCH, 2, 32, 48, device=device)
    batch = Batch({"2t": fields}, {"lsm": torch.zeros(32, 48)}, {"t": fields[:, :, None]}, metadata)
    batch, model = batch.to(device), model.to(device)
    descend(model, lambda: (model(batch).surf_vars["2t"] - fields[:, :1]).abs().mean(), steps)


def deepmd(optimizer, steps, water):
    descriptor = {"type": "se_e2_a", "sel": [46, 92], "rcut": 6.0, "rcut_smth": 0.5, "type_one_side": True}
    descriptor |= {"neuron": [25, 50, 100], "axis_neuron": 16, "precision": "float32"}
    fitting = {"neuron": [240] * 3, "resnet_dt": True, "precision": "float32"}
    # A run as short as these learns most if its learning rate hardly decays.
    rate = {"type": "exp", "start_lr": 1e-3, "stop_lr": 5e-4}
    if optimizer == "dpa3":
        optimizer, activation = "Adam", {"activation_function": "silut:10.0"}
        descriptor = {"type": "dpa3", "repflow": STOCK_REPFLOW, "precision": "float32"} | activation
        fitting |= activation
    data = {"systems": [f"{water}/data_{number}" for number in range(3)], "batch_size": 1}
    document = {
        "model": {
            "type_map": ["O", "H"],
            "data_stat_nbatch": 20,
            "descriptor": descriptor,
            "fitting_net": fitting,
        },
        "learning_rate": rate,
        "optimizer": {"type": optimizer.replace("scored", "Adam")},
        "loss": {"type": "ener"},
        "training": {"training_data": data, "numb_steps": steps, "disp_freq": 10**6, "save_freq": 10**6},
    }
    threads = str(torch.get_num_threads())
    os.environ.update(
        NUM_WORKERS="0", DP_INTER_OP_PARALLELISM_THREADS="1", DP_INTRA_OP_PARALLELISM_THREADS=threads
    )
    from deepmd.main import main

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("input.json").write_text(json.dumps(document))
        main(["--pt", "train", "input.json", "--skip-neighbor-stat"])
        return errors_on(Path(water) / "data_3") if optimizer == "scored" else {}


def errors_on(system):
    from deepmd.infer import DeepPot

    sets, types = sorted(system.glob("set.*")), np.loadtxt(system / "type.raw", dtype=int)
    coord, box, energy, force = (
        np.concatenate([np.load(each / f"{name}.npy") for each in sets])
        for name in ("coord", "box", "energy", "force")
    )
    energies, forces, _ = DeepPot("model.ckpt.pt", auto_batch_size=len(types)).eval(coord, box, types)
    errors = {
        "rmse_e": (energies.ravel() - energy.ravel()) / len(types),
        "rmse_f": forces.ravel() - force.ravel(),
    }
    return {name: float(np.sqrt(np.mean(error**2))) for name, error in errors.items()}


if __name__ == "__main__":
    case, steps, water, device = sys.argv[1], int(sys.argv[2]), *sys.argv[3:]
    starts, ends, scores = [], [], {}

    def note_end(*_):
        if device != "cpu":
            torch.accelerator.synchronize()
        ends.append(time.time())

    register_optimizer_step_pre_hook(lambda *_: starts.append(time.time()))
    register_optimizer_step_post_hook(note_end)
    if case in TRANSOLVERS:
        physicsnemo(case, steps, device)
    elif case == "weather":
        aurora(steps, device)
    else:
        scores = deepmd(case, steps, water)
    figures = scores | {
        "step": statistics.median(later - earlier for earlier, later in pairwise(ends)),
        "update": statistics.median(end - start for start, end in zip(starts[1:], ends[1:], strict=True)),
        "first_step": ends[0] - psutil.Process().create_time(),
    }
    print(json.dumps(figures))
