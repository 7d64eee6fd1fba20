"""Seeds the random generators on the host, so that a sample does not depend on what was read before it."""

import gc
import logging
import random
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from runner.base.seeds import derive_key
from runner.contracts import Source
from runner.parallel.host_generators import seed_host_generators
from runner.store.user_modules import is_library

Generator = random.Random | np.random.RandomState | np.random.BitGenerator | torch.Generator

_MAX_OBJECTS = 20_000
_MAX_ITEMS = 1000
"""A longer list or dict is taken to hold data, and is not searched for generators."""
_DEAD_ENDS = (str, bytes, int, float, torch.Tensor, ModuleType, logging.Logger, random.SystemRandom)
_GLOBAL_GENERATORS = (random.random.__self__, np.random.random.__self__, torch.default_generator)  # type: ignore[attr-defined]


def read_seeded(source: Source, ids: Sequence[int], seeds: Sequence[int]) -> list[Any]:
    """Reads the samples `ids`. If the source uses the global generators, each sample gets its own seed."""
    if not source.uses_global_rng:
        return source.read(ids)
    if hasattr(source, "read_seeded"):
        return source.read_seeded(ids, seeds)
    samples = []
    for index, seed in zip(ids, seeds, strict=True):
        seed_host_generators(seed)
        samples += source.read([index])
    return samples


def seed_each(generators: Iterable[Generator], seed: int) -> None:
    """Seeds each generator in place, all differently."""
    for number, generator in enumerate(generators):
        own = derive_key(seed, "generator", number)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(own).state
        else:
            generator.seed(own % 2**32)


def generators_in(root: Any) -> list[Generator]:
    """Returns the random generators that an object holds or names, other than the global ones.

    It looks through attributes, containers and closures. In the user's own code, it also looks through
    classes and the globals that their functions use. The order is the same in every process.
    """
    found, seen, queue = [], {id(each) for each in _GLOBAL_GENERATORS}, deque([root])
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        if id(value) in seen or isinstance(value, _DEAD_ENDS):
            continue
        seen.add(id(value))
        if isinstance(value, Generator):
            found.append(value)
        else:
            queue += _neighbours(value)
    return found


def _neighbours(value: Any) -> list[Any]:
    """Returns the objects through which `value` might reach a generator."""
    if isinstance(value, FunctionType):
        names = _names_in(value.__code__) if _is_the_users(value) else []
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        for module in [each for each in used if isinstance(each, ModuleType) and _is_the_users(each)]:
            used += [vars(module)[name] for name in names if name in vars(module)]
        return [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *used]
    if isinstance(value, type):
        return [*vars(value).values(), *value.__bases__] if _is_the_users(value) else []
    if isinstance(value, list | tuple | dict | deque) and len(value) > _MAX_ITEMS:
        return []
    is_module_namespace = isinstance(value, dict) and "__spec__" in value
    # A set has no order that another process would share.
    return [] if is_module_namespace or isinstance(value, set | frozenset) else gc.get_referents(value)


def _is_the_users(definition: FunctionType | type | ModuleType) -> bool:
    """Tells the user's code from a library's, whose generators may serve other purposes too."""
    module = definition.__name__ if isinstance(definition, ModuleType) else str(definition.__module__)
    return module == "__main__" or not (
        module.partition(".")[0] in sys.stdlib_module_names or is_library(module)
    )


def _names_in(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
