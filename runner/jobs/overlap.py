"""Counts the validation and test samples that are copies of training samples.

Samples are compared in two ways. Their places in the files (`Source.sample_spans`) cost nothing to compare,
however large the data. Their contents are compared by digest, which also finds copies in other files, but
needs to read them: so it covers a limited number of samples.
"""

import dataclasses
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from runner.base.errors import InputError
from runner.base.fingerprint import fingerprint
from runner.base.heartbeat import beat
from runner.base.seeds import derive_key
from runner.contracts import Source
from runner.data.dataset_source import DatasetSource
from runner.data.loader import fixed_subset
from runner.data.seeding import generators_in, read_seeded
from runner.data.shards import Shards
from runner.data.task_data import TaskData
from runner.engine.timeline import Timeline
from runner.jobs.context import Context
from runner.jobs.statistics import CachedStatistics

log = logging.getLogger(__name__)

_MIN_SAMPLES = 4096
_MAX_SAMPLES = 100_000
_BYTES_A_SAMPLE = 1 << 14
"""A split's budget of bytes is this times its budget of samples, so fewer large samples are read."""
_CHUNK = 32
_NAMES_OF_SAMPLES = {"id", "idx", "index", "name", "path", "file", "filename", "origin", "mesh_file"}
"""The entries of a sample that say where it comes from, and so differ between copies."""


class _NotPlainData(Exception):
    """Raised for a sample whose content cannot be compared."""


def record_overlap(
    context: Context,
    task_data: Collection[TaskData],
    statistics: CachedStatistics,
    timeline: Timeline,
    trained_before: Sequence[Source],
) -> None:
    """Adds the entry `overlap` to the summary, unless an earlier start has done so. Only rank 0 calls it."""
    if "overlap" in context.directory.summary:
        return

    def cached(key: object, compute: Callable[[], Any]) -> Any:
        """Runs that share a `stats.file` share this result too."""
        entries, digests = context.index.entries, statistics.fingerprints(task_data)
        name = fingerprint([key, digests, *map(statistics.fingerprint, trained_before)])
        if name not in entries:
            entries[name] = compute()
            if context.settings.stats.file and context.settings.stats.mode == "update":
                context.index.save()
        return entries[name]

    num_trained = timeline.plan.length() * context.settings.training.batch_size
    context.directory.update_summary(overlap=find_overlap(task_data, num_trained, cached, trained_before))


def find_overlap(
    task_data: Iterable[TaskData],
    num_trained: int = 0,
    cached: Callable[[object, Callable[[], Any]], Any] = lambda key, compute: compute(),
    trained_before: Sequence[Source] = (),
) -> dict[str, dict[str, Any]]:
    """Returns the entry `overlap` of the summary, and warns of each held-out split that has copies.

    For each such split, the result has the number of `copies`, the number of its `samples`, and whether the
    search was `complete`. If it was not, `copies` is a lower bound. `num_trained` is how many samples the
    whole run trains on. A longer run can afford to compare more. `cached` may keep the costly part.
    The samples of `trained_before`, such as those of a fork's parent, count as training samples too.
    """
    task_data = list(task_data)
    held_out = {
        data.with_prefix(name): split.source
        for data in task_data
        for name, split in data.splits.items()
        if name != "train"
    }
    if not held_out:
        return {}
    limit = int(np.clip(num_trained // 10, _MIN_SAMPLES, _MAX_SAMPLES))
    training = [*(data.splits["train"].source for data in task_data), *trained_before]
    by_content = cached(["overlap", limit], lambda: _compare_contents(training, held_out, limit))
    overlap = {}
    for key, source in held_out.items():
        (num_equal, first_equal, is_complete), places = by_content[key], shared_places(source, training)
        if count := max(num_equal, len(places)):
            example = f"those of {min(places)[0]}" if places else f"sample {first_equal}"
            problem = f"{count} of the {len(source)} samples of data.{key} are also trained on"
            log.warning("%s, such as %s. Its metrics will be too good.", problem, example)
        overlap[key] = {"copies": count, "samples": len(source), "complete": is_complete}
    return overlap


def _compare_contents(
    training: Sequence[Source], held_out: Mapping[str, Source], limit: int
) -> dict[str, tuple[int, int | None, bool]]:
    """Returns for each held-out split its number of copies, the first one's id, and whether all was read."""
    known = [digest for source in training for digest in _digests(source, limit, "train").values()]
    has_read_all = len(known) == sum(map(len, training))
    trained, results = set(known), {}
    for key, source in held_out.items():
        digests = _digests(source, limit, "held out")
        equal = [index for index, digest in digests.items() if digest in trained]
        # Random augmentation can make two samples equal by chance, but hardly in a second draw as well.
        again = _digests_of(source, equal, limit, "again") if source.uses_global_rng else digests
        equal = [index for index in equal if again.get(index) in trained]
        results[key] = len(equal), min(equal, default=None), has_read_all and len(digests) == len(source)
    return results


def shared_places(source: Source, training: Sequence[Source]) -> set[tuple[str, int]]:
    """Returns the file and the index of each sample that a training source reads from the same place."""
    trained = defaultdict(list)
    for each in training:
        for place, span in each.sample_spans():
            trained[place].append(span)
    return {
        (place, index)
        for place, span in source.sample_spans()
        for other in trained[place]
        for index in range(max(span.start, other.start), min(span.stop, other.stop))
    }


def files_with_spans(sources: Iterable[Source]) -> set[str]:
    """Returns the files from which these sources take their samples by number, as `sample_spans` has them."""
    return {place for source in sources for place, _ in source.sample_spans()}


def _digests(source: Source, limit: int, purpose: str) -> dict[int, bytes]:
    """Returns the digests of at most `limit` samples, by id."""
    if isinstance(source, DatasetSource) and not source.seed_generators and generators_in(source.dataset):
        return {}  # Each read would advance those generators, and so change the run.
    # A scattered subset would load every shard.
    subset = None if isinstance(source, Shards) else fixed_subset(len(source), limit)
    return _digests_of(source, subset or range(min(len(source), limit)), limit, purpose)


def _digests_of(source: Source, ids: Sequence[int], limit: int, purpose: str) -> dict[int, bytes]:
    """Returns the digests of these samples, as far as the budget of bytes goes and they can be read."""
    digests: dict[int, bytes] = {}
    start, num_bytes = 0, 0
    # The run itself reports a sample that cannot be read.
    with suppress(InputError, _NotPlainData):
        while start < len(ids) and num_bytes < limit * _BYTES_A_SAMPLE:
            chunk = list(ids[start : start + min(start + 1, _CHUNK)])  # The first samples may be huge.
            # With the same seeds, the random parts of two splits would be equal.
            first_seed = derive_key("overlap", purpose) % 2**31
            samples = read_seeded(source, chunk, [first_seed + index for index in chunk])
            for index, sample in zip(chunk, samples, strict=True):
                content = b"".join(_parts(source.content_of(sample)))
                digests[index] = hashlib.sha256(content).digest()
                num_bytes += len(content)
            start += len(chunk)
            beat()
    return digests


def _parts(value: Any) -> Iterator[bytes]:
    """Yields bytes that identify plain data: arrays, numbers and text, in any containers."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield str(value.shape).encode()
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float | complex | np.generic | PurePath | None):
        yield repr(value).encode() + b","
    elif isinstance(value, list | tuple | np.ndarray) and not hasattr(value, "_asdict"):
        yield b"["
        for item in value:
            yield from _parts(item)
        yield b"]"
    elif hasattr(value, "__array_interface__"):  # An image of PIL.
        yield from _parts(np.asarray(value))
    else:
        entries = _entries(value)
        for key in sorted(entries.keys() - _NAMES_OF_SAMPLES or entries.keys(), key=str):
            yield f"{key}:".encode()
            yield from _parts(entries[key])


def _entries(value: Any) -> Mapping[Any, Any]:
    """Returns the named parts of a mapping, a named tuple, a dataclass or a graph of PyTorch Geometric."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for method in ("_asdict", "to_dict"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise _NotPlainData
