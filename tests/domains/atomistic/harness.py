"""Builds a task and its model as the engine does, from frames in memory."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from runner.config import recipes
from runner.contracts import Draw, Progress
from runner.domains import atomistic
from runner.domains.atomistic.data.finding import System
from runner.domains.atomistic.data.frames import MemorySet, Sample, StoredFrame
from runner.domains.atomistic.data.source import FrameSource
from runner.domains.atomistic.training.task import AtomisticTask
from runner.domains.precision import default_dtype

NAMES = ["O", "H", "C"]
TINY = {"rcut": 3.5, "neuron": [4, 8], "axis_neuron": 2, "fitting": {"neuron": [6, 6]}}
TINY_DPA1 = TINY | {"_target_": "runner.domains.atomistic.Dpa1", "attn": 5, "tebd_dim": 3, "attn_layer": 1}
TINY_DPA3 = {
    **{
        "_target_": "runner.domains.atomistic.Dpa3",
        "rcut": 3.5,
        "rcut_smth": 3.0,
        "a_rcut": 2.4,
        "a_rcut_smth": 2.0,
    },
    **{"n_dim": 6, "e_dim": 5, "a_dim": 4, "nlayers": 3, "axis_neuron": 2, "update_residual": 0.5},
    **{"activation_function": "silut:1.0", "fitting": {"neuron": [6, 6]}},
}
POLYNOMIAL = {"use_exp_switch": False, "rcut_smth": 0.5, "a_rcut_smth": 0.5}
TINY_MACE = {
    "_target_": "runner.domains.atomistic.Mace",
    "rcut": 3.5,
    "hidden_irreps": "2x0e+2x1o",
    "max_ell": 1,
}
TINY_MACE |= {"type_map": None, "avg_num_neighbors": None, "correlation": 2, "radial_MLP": [4]}
TINY_RUN = [
    *(
        "experiment=potential",
        "data=atoms",
        "training.precision=fp64",
        "training.steps=3",
        "training.batch_size=2",
    ),
    *("model.rcut=3.5", "model.neuron=[4,8]", "model.axis_neuron=2", "model.fitting.neuron=[6]"),
]
MOMENTS = {"_target_": "runner.domains.atomistic.Moments", "rcut": 3.5}
TINY_MOMENTS = MOMENTS | {"radial_width": 5, "channels": 2, "fitting": {"neuron": [6, 6]}}
SE_A = {"_target_": "runner.domains.atomistic.SeA"}
SPRINGS = {"_target_": "tests.domains.atomistic.springs.model.Springs", "rcut": 3.5}
V2 = {"tebd_input_mode": "strip", "smooth_type_embedding": True, "set_davg_zero": False}


def measure(requests, chunk=3):
    """The statistics, merged from several pieces."""
    results = []
    for request in requests:
        ids = list(range(len(request.source)))
        parts = [request.measure(request.source.read(ids[i : i + chunk])) for i in range(0, len(ids), chunk)]
        merged = {}
        for key in {key for part in parts for key in part}:
            merge = request.merge if callable(request.merge) else request.merge[key]
            merged[key] = functools.reduce(merge, [part[key] for part in parts if key in part])
        results.append(merged)
    return results


def source_of(frames, names=NAMES):
    return FrameSource([System([MemorySet("memory", names, frames)], None)])


@dataclass
class Built:
    task: AtomisticTask
    model: torch.nn.Module
    recipe: dict
    dtype: torch.dtype

    def collate(self, samples, training=True, keys=None):
        keys = range(len(samples)) if keys is None else keys
        return self.task.collate(
            samples, Draw(source="", training=training, dtype=self.dtype, update_key=0, sample_keys=keys)
        )

    def batch(self, frames, training=True, keys=None):
        stored = MemorySet("memory", self.model.type_map, frames)
        return self.collate([Sample(stored, index) for index in range(len(frames))], training, keys)

    def terms(self, *batches):
        """Each term's mean over the batches together."""
        counts = [self.task.counts(batch) for batch in batches]
        sums = [self.task.loss_sums(self.model, batch) for batch in batches]
        return {k: sum(s[k] for s in sums) / max(sum(c[k] for c in counts), 1) for k in sums[0]}

    def loss(self, *batches, lr_ratio=1.0):
        weights = self.task.loss_weights(progress(lr_ratio))
        return sum(weights[name] * value for name, value in self.terms(*batches).items())

    def gradients(self, loss):
        self.model.zero_grad()
        loss.backward()
        return {name: p.grad.clone() for name, p in self.model.named_parameters() if p.grad is not None}

    def scores(self, *batches):
        with torch.no_grad():
            sums = [self.task.score_sums(self.model, batch) for batch in batches]
        return self.task.scores({key: sum(s[key] for s in sums).numpy() for key in sums[0]}, "")


def progress(lr_ratio=1.0):
    return Progress(step=0, total_steps=1, lr_ratio=lr_ratio, source="", update_key=7)


def build(train, loss=None, model=TINY, val=None, dtype=torch.float64, pretrained=None):
    """`train` and `val` are sources or lists of frames; validation defaults to the training frames.

    `pretrained` is an earlier result, which serves as `init_from` does with `init.bias=keep`.
    """
    train, val = (source_of(s) if isinstance(s, list) else s for s in (train, val or train))
    task = AtomisticTask(loss or atomistic.EnerLoss(), {"": train}, {"": val}, cache_mb=10)
    model = {"_target_": "runner.domains.atomistic.SeA"} | model
    if pretrained:
        model = task.continue_from(model, pretrained.recipe, False)
    recipe = task.prepare(model, measure)
    module = from_recipe(recipe, dtype)
    task.initialise(module)
    if pretrained:
        weights = {name: tensor.clone() for name, tensor in pretrained.model.state_dict().items()}
        module.load_state_dict(task.adapt_weights(weights, pretrained.recipe, module))
    return Built(task, module, recipe, dtype)


def from_recipe(recipe, dtype=torch.float64):
    with default_dtype(dtype), torch.random.fork_rng():
        torch.manual_seed(0)
        return recipes.build(recipe)


def random_frame(seed, num_atoms=7, periodic=(True, True, True), **labels):
    """Atoms on a jittered grid in a triclinic cell. `labels` gives the shape of each random array."""
    generator = np.random.default_rng(seed)
    box = 4.2 * np.eye(3) + generator.uniform(-0.5, 0.5, (3, 3))
    sites = generator.permutation(np.indices((3, 3, 3)).reshape(3, -1).T)[:num_atoms]
    arrays = {"coord": (sites + generator.uniform(-0.15, 0.15, sites.shape)) / 3 @ box, "box": box}
    shapes = {"energy": 1, "force": (num_atoms, 3)} | labels
    arrays |= {name: generator.normal(size=shape) for name, shape in shapes.items() if shape is not None}
    return StoredFrame(generator.permutation(np.arange(num_atoms) % 3), periodic, arrays)


def write_system(folder, frames, names=NAMES):
    """A DeePMD folder of frames that share the first one's types."""
    (folder / "set.000").mkdir(parents=True)
    np.savetxt(folder / "type.raw", frames[0].types, fmt="%d")
    if names:
        (folder / "type_map.raw").write_text("\n".join(names) + "\n")
    if not any(frames[0].periodic):
        (folder / "nopbc").touch()
    for name in frames[0].arrays:
        np.save(
            folder / "set.000" / f"{name}.npy", np.stack([frame.arrays[name].ravel() for frame in frames])
        )
    return folder


def xyz(frames, keys="", names=NAMES):
    """Extended XYZ, with further `keys` in each frame."""

    def words(values):
        return " ".join(f"{value:.17e}" for value in np.ravel(values))

    lines = []
    for types, periodic, arrays in frames:
        own = [f'Lattice="{words(arrays["box"])}"'] * any(periodic) + [
            "Properties=species:S:1:pos:R:3:forces:R:3"
        ]
        own += [f'{name}="{words(arrays[name])}"' for name in ("energy", "virial") if name in arrays]
        rows = np.hstack([arrays["coord"], arrays["force"]])
        lines += [str(len(types)), " ".join([*own, keys])]
        lines += [f"{names[kind]} {words(row)}" for kind, row in zip(types, rows, strict=True)]
    return "\n".join([*lines, ""])
