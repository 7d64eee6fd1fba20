"""Records a start of a run: its provenance, its amendments and the copy of the user's code."""

import bisect
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from runner.base import slurm_job
from runner.base.fingerprint import fingerprint
from runner.config.options import OptionError
from runner.config.starting import Resume
from runner.engine.state import RunState
from runner.jobs.context import Context
from runner.parallel.devices import device_name
from runner.store.checkpoints import list_checkpoints
from runner.store.code_copy import CodeCopy
from runner.store.code_import import Code, code_in_use
from runner.store.files import DamagedFile
from runner.store.provenance import LAYOUT_KEYS, Provenance

log = logging.getLogger(__name__)


def record_start(
    context: Context,
    fingerprints: Mapping[str, str],
    command: Sequence[str],
    stack: ExitStack,
    state: RunState,
) -> dict[str, Any]:
    """Records this start, and returns the provenance's essentials. Later imports go to the run's `code/`."""
    essentials = context.world.no_timeout.on_main(
        partial(_record_on_main, context, state, fingerprints, command)
    )
    code, copy = _code(), CodeCopy(context.directory.path)
    # Any rank or loader worker may be the only one to import a module.
    if not context.world.is_main:
        copy.add(code.sources)
    code.copies.append(copy)
    stack.callback(code.copies.remove, copy)
    return essentials


def _code() -> Code:
    code = code_in_use()
    assert code is not None
    return code


def _record_on_main(
    context: Context, state: RunState, fingerprints: Mapping[str, str], command: Sequence[str]
) -> dict[str, Any]:
    """Records this start in the provenance and the summary, and returns the provenance's essentials."""
    world, training = context.world, context.settings.training
    provenance = Provenance(context.directory)
    if provenance.damage:
        log.warning("%s It is written anew from the newest checkpoint.", provenance.damage)
    _amend(provenance.record["amendments"], context.settings.resume, state)
    layout = {
        "device": device_name(world.device),
        "processes": world.size,
        "threads": torch.get_num_threads(),
        **{key: getattr(training, key) for key in LAYOUT_KEYS},
    }
    if context.settings.init_from and "init_from" not in provenance.record:
        provenance.record["init_from"] = _weights_fingerprint(Path(context.settings.init_from))
        _note_edits_since(Path(context.settings.init_from), provenance)
    is_resumed = state.step > 0 or bool(list_checkpoints(context.directory.checkpoints))
    CodeCopy(context.directory.path).keep(_code().sources, state.step if is_resumed else None)
    provenance.record_start(state.step, fingerprints, layout, command, context.settings.as_dict())
    if missing := ", ".join(provenance.record["code_not_kept"]):
        log.info("This run cannot be reproduced from its directory alone, which has no copy of %s.", missing)
    context.directory.update_summary(status="running", step=state.step)
    if context.settings.stats.mode == "update":
        context.index.save()
    if training.requeue and not slurm_job.job_id():
        log.warning("training.requeue=true has no effect: this is no SLURM job.")
    return provenance.essentials()


def _amend(amendments: list[dict[str, Any]], resume: Resume, state: RunState) -> None:
    """Adds this start's `resume.*` options to the run's `amendments`, to take effect at the present step."""
    pending = amendments[state.num_amendments :]
    length = max([state.total_steps, *(amendment["extend_to"] or 0 for amendment in pending)])
    if resume.extend_to is not None and resume.extend_to < length:
        problem = f"the run is {length} steps long already. Give its new total length, in steps."
        raise OptionError("resume.extend_to", resume.extend_to, problem)
    # The same command, run again after a pre-emption, must not amend the run a second time.
    is_same = bool(amendments) and resume.as_dict().items() <= amendments[-1].items()
    is_repeat = is_same and (resume.extend_to or slurm_job.is_restart())
    if resume != Resume() and not is_repeat:
        # The list stays sorted: after a return to an older checkpoint, some amendments lie ahead.
        bisect.insort(amendments, {"step": state.step, **resume.as_dict()}, key=lambda each: each["step"])


def _weights_fingerprint(path: Path) -> str:
    """Returns a digest of the file, run or checkpoint that `init_from` names."""
    models = [*path.glob("model*.safetensors"), *path.glob("best*/*.safetensors")]
    return fingerprint(None, [path] if path.is_file() else sorted(models or path.rglob("manifest.json")))


def _note_edits_since(source: Path, provenance: Provenance) -> None:
    """Names the modules that differ from those of the run that `init_from` names, whose code never runs."""
    sources = _code().sources
    with suppress(DamagedFile):
        theirs = CodeCopy.of_weights(source).checksums()
        if changed := [s.file for name, s in sources.items() if theirs.get(name, s.sha256) != s.sha256]:
            log.info("init_from: its run had other versions of %s. Today's are used.", ", ".join(changed))
            provenance.record["init_from_edits"] = changed
