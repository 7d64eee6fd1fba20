"""Seeds the global random generators before each call of a model or of a user's code."""

import torch

from runner.base.seeds import derive_key
from runner.contracts import Progress
from runner.parallel.devices import seed_generators
from runner.parallel.host_generators import seed_host_generators
from runner.parallel.world import World


def seed_everything(device: torch.device, seed: int) -> None:
    """Seeds the global generators of Python and NumPy, and those of torch for the CPU and for `device`."""
    seed_host_generators(seed)
    seed_generators(device, seed)


def seed_all_ranks_alike(world: World, progress: Progress, *purpose: str) -> None:
    """Seeds the global generators with a seed that depends only on the update and on `purpose`.

    This is for code that may add noise to the weights. Different noise would make the ranks' copies differ.
    """
    seed_everything(world.device, derive_key(progress.update_key, *purpose))


def seed_forward_pass(world: World, progress: Progress, *indices: int) -> None:
    """Seeds the global generators for the forward pass that `indices` identify within an update.

    Python's and NumPy's generators get the same seed on all ranks. Their draws often choose a path through
    the model, and all ranks must take the same path. torch's generators, which dropout uses, get a seed for
    each data-parallel rank. Ranks that work on the same samples share that seed, since they must all add the
    same noise to them.
    """
    seed_host_generators(derive_key(progress.update_key, "path", *indices))
    rank = world.mesh.index("data")
    seed_generators(world.device, derive_key(progress.update_key, "pass", rank, *indices))
