"""Prepares the fork server of `processes.py`, which imports this module. No test should import it."""

import gc
import importlib
import signal
import sys
from contextlib import suppress

from runner.base.errors import InputError
from runner.store.provenance import versions
from runner.store.user_modules import sources_for
from tests.support.folders import ROOT
from tests.support.processes import speed_up_this_process
from tests.support.seeding import seed_by_name

_LIBRARIES = [
    *("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"),
    *("torch.utils.tensorboard", "matplotlib.figure", "matplotlib.backends.backend_agg"),
    *("scipy.sparse.linalg", "scipy.io", "ase.io", "vesin", "xarray", "cf_xarray", "pytest"),
]
_LANGUAGE_LIBRARIES = ["transformers.models.llama.modeling_llama", "transformers.generation.utils", "peft"]
_PROGRAMS = ("runner.__main__", "runner.jobs.worker", "runner.experiment.job_worker")


def _modules():
    paths = (path.relative_to(ROOT).with_suffix("") for path in sorted((ROOT / "runner").rglob("*.py")))
    names = [".".join(path.parts).removesuffix(".__init__") for path in paths]
    if "transformers" in sys.modules:
        return [*_LIBRARIES, *_LANGUAGE_LIBRARIES, *(name for name in names if name not in _PROGRAMS)]
    return [*_LIBRARIES, *(n for n in names if not n.startswith((*_PROGRAMS, "runner.domains.language.")))]


gc.disable()
for _name in _modules():
    with suppress(ImportError, InputError):  # Its extra is not installed.
        importlib.import_module(_name)
# Both cache what they find out about the installed packages.
versions()
sources_for({"_target_": "builtins.dict"})
speed_up_this_process()
seed_by_name("server")  # The forks inherit the states of NumPy's and torch's generators.
signal.pthread_sigmask(signal.SIG_SETMASK, [])  # The first fork may be asked for while signals are blocked.
gc.freeze()  # Otherwise each fork's first full collection would copy the whole heap.
gc.enable()
