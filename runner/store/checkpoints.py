"""Writes and reads checkpoints: a folder with one safetensors file for each rank, and a manifest.

A checkpoint is written under a hidden name, and published by renaming its folder.
"""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from runner.base.drafts import publish, sync
from runner.base.errors import InputError, RunError
from runner.base.fingerprint import file_checksum
from runner.base.followed import steady
from runner.base.stamps import Stamp, stamp
from runner.config.saving import Checkpointing
from runner.parallel.lazy_tensors import LazyTensors
from runner.store.config_copy import copy_of_config, refuse_edited_config
from runner.store.files import DamagedFile, read_json, write_durably
from runner.store.tensors import SavedTensors, narrow, serialised, snapshot
from runner.store.upgrade import FORMAT

if TYPE_CHECKING:
    from runner.parallel.world import Channel

log = logging.getLogger(__name__)

FROZEN = "frozen"
"""The folder beside the checkpoints that holds the frozen weights, which they share with the model files."""
KEEP = "KEEP"
"""The empty file that marks a checkpoint of `checkpoint.keep_every_steps`."""


@dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint, whose tensors are read when they are asked for."""

    folder: Path
    content: dict[str, Any]
    """The JSON data that was saved beside the tensors."""
    tensors: SavedTensors
    frozen: dict[str, Any]
    """The size and checksum of each file in the folder `FROZEN` that it needs."""
    frozen_names: Set[str]
    """The names of the tensors that come from those files."""
    config: str | None
    """The run's config as YAML text, if the checkpoint has a copy of it."""


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _matches_its_checksum(manifest: dict[str, Any]) -> bool:
    return manifest.get("sha256") == _digest({key: v for key, v in manifest.items() if key != "sha256"})


def read_manifest(folder: Path) -> dict[str, Any]:
    """Returns a checkpoint's manifest. Raises a `DamagedFile` if that is not intact."""
    manifest = read_json(folder / "manifest.json", "manifest", _matches_its_checksum)
    if any(Path(name).name != name for name in [*manifest["files"], *manifest[FROZEN]]):
        raise DamagedFile(f"{folder / 'manifest.json'} names a file outside its folder.")
    return manifest


def listed_files(folder: Path, manifest: Mapping[str, Any]) -> dict[Path, Any]:
    """Returns the size and checksum of each file that a checkpoint needs, the frozen weights included."""
    files = {folder.parent / FROZEN / name: entry for name, entry in manifest[FROZEN].items()}
    return files | {folder / name: entry for name, entry in manifest["files"].items()}


def _damage(folder: Path, rank: int = 0, num_ranks: int = 1) -> str | None:
    """Returns what is wrong with the manifest, or with the files that this rank checks, if anything."""
    try:
        files = listed_files(folder, read_manifest(folder))
        for path, expected in list(files.items())[rank::num_ranks]:
            if damage := _damage_of_file(path, expected):
                return damage
    except DamagedFile as error:
        return str(error)
    return None


def _damage_of_file(path: Path, expected: Mapping[str, Any]) -> str | None:
    """Returns how a file differs from the size and the checksum that a manifest has for it, if it does."""
    try:
        if (size := path.stat().st_size) != expected["bytes"]:
            return f"{path} has {size} bytes, not {expected['bytes']}."
        if file_checksum(path) != expected["sha256"]:
            return f"{path} does not match its checksum."
    except FileNotFoundError:
        return f"{path} is missing."
    return None


def _open(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)
    frozen = manifest[FROZEN]
    own = [folder / name for name in manifest["files"]]
    tensors = SavedTensors([*(folder.parent / FROZEN / name for name in frozen), *own])
    frozen_names = tensors.keys() - SavedTensors(own).keys() if frozen else set()
    return Checkpoint(folder, manifest["content"], tensors, frozen, frozen_names, manifest.get("config"))


def read_checkpoint(folder: Path) -> Checkpoint:
    """Opens a checkpoint in one process, after it has checked all of its files."""
    if damage := _damage(folder):
        raise DamagedFile(f"The checkpoint is damaged: {damage}")
    return _open(folder)


def step_of(checkpoint: Path) -> int:
    """Returns the step at which a checkpoint was saved, from the name of its folder."""
    return int(checkpoint.name.removeprefix("step_"))


def list_checkpoints(root: Path) -> list[Path]:
    """Returns the checkpoints' folders in `root`, oldest first."""
    found = [folder for folder in root.glob("step_*") if folder.name.removeprefix("step_").isdecimal()]
    return sorted(found, key=step_of)


def is_kept(checkpoint: Path) -> bool:
    """Tells whether a checkpoint is kept permanently, through `checkpoint.keep_every_steps`."""
    return (checkpoint / KEEP).exists()


def retire(checkpoint: Path) -> Path:
    """Renames a folder to a hidden name, so that a crash while deleting it leaves no partial checkpoint."""
    return checkpoint.rename(checkpoint.with_name(f".old_{checkpoint.name}"))


def newest_checkpoint(root: Path, channel: "Channel") -> tuple[Checkpoint | None, list[Path]]:
    """Returns the newest intact checkpoint, if there is any, and the damaged ones that are newer.

    All ranks must call it. They share the work of checking the files. A run whose `config.yaml` no longer
    describes the checkpoint's experiment is refused.
    """
    damaged: list[Path] = []
    for name in channel.on_main(lambda: [folder.name for folder in reversed(list_checkpoints(root))]):
        with channel.failing_together():
            own_damage = _damage(root / name, channel.rank, channel.size)
        damage = next(filter(None, channel.gather(own_damage)), None)
        if damage is None:
            checkpoint = _open(root / name)
            channel.on_main(partial(refuse_edited_config, root.parent, checkpoint.config))
            return checkpoint, damaged
        log.warning("Checkpoint %s is damaged, so the one before it is tried: %s", name, damage)
        damaged.append(root / name)
    if damaged:
        raise InputError(
            f"Every checkpoint in {root} is damaged. {damage} Restore one, or move them away to start over."
        )
    return None, []


def set_aside(damaged: list[Path]) -> None:
    """Renames damaged checkpoints, so that their steps can be saved again and nothing is lost."""
    for folder in damaged:
        aside = folder.with_name(f"damaged_{folder.name}")
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)


class CheckpointWriter:
    """Writes checkpoints in a background thread, one at a time. A failure is raised by the next call."""

    def __init__(
        self, root: Path, options: Checkpointing, channel: "Channel", last: Checkpoint | None
    ) -> None:
        self._named_root, self._options, self._channel = root, options, channel
        self._frozen = last.frozen if last else {}
        self._stamps_of_frozen = self._stamp_frozen()
        self._config = copy_of_config(root.parent) if channel.rank == 0 else None
        self._pending: Future[None] | None = None

    @property
    def _root(self) -> Path:
        return steady(self._named_root)

    def _stamp_frozen(self) -> dict[str, Stamp | None]:
        """Returns the stamps of those files of frozen weights that this rank looks after."""
        names = sorted(self._frozen)[self._channel.rank :: self._channel.size]
        return {name: stamp(self._root / FROZEN / name) for name in names}

    def has_lost_frozen(self) -> bool:
        """Tells whether the stored frozen weights are missing or damaged, so that `save` needs them again.

        All ranks must call it. A file is only read if its size or its times have changed.
        """
        self.wait()
        with self._channel.failing_together():
            before, self._stamps_of_frozen = self._stamps_of_frozen, self._stamp_frozen()
            changed = [name for name, now in self._stamps_of_frozen.items() if now != before[name]]
            is_lost = any(_damage_of_file(self._root / FROZEN / name, self._frozen[name]) for name in changed)
        if is_lost := bool(self._channel.max([is_lost])[0]):
            log.info("The frozen weights in checkpoints/%s are lost, so they are written again.", FROZEN)
            self._frozen, self._stamps_of_frozen = {}, {}
        return is_lost

    def save(
        self,
        step: int,
        tensors: dict[str, Tensor],
        content: Mapping[str, Any],
        frozen: dict[str, Tensor] | None,
    ) -> None:
        """Starts to write a checkpoint. All ranks must call it.

        `tensors` are those that this rank saves, and the dict is emptied. `content` is JSON data, of which
        rank 0's is saved. `frozen` are this rank's frozen weights, which are given only for the first
        checkpoint, and after they were lost.
        """
        self.wait()
        executor = ThreadPoolExecutor(1, "checkpoint")
        frozen = None if frozen is None else snapshot(frozen)
        self._pending = executor.submit(
            self._write, step, snapshot(tensors), json.loads(json.dumps(content)), frozen
        )
        executor.shutdown(wait=False)

    def save_frozen(self, frozen: dict[str, Tensor]) -> None:
        """Writes this rank's frozen weights at once, ahead of the next checkpoint. All ranks must call it."""
        self.wait()
        self._write_frozen(snapshot(frozen))

    def wait(self) -> None:
        """Waits for the checkpoint that is being written, and raises its error if it failed."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(
        self, step: int, tensors: dict[str, Tensor], content: dict[str, Any], frozen: dict[str, Tensor] | None
    ) -> None:
        if frozen is not None:
            self._write_frozen(frozen)
        with self._draft(f"{step:08d}") as draft:
            manifest = {
                "format": FORMAT,
                "step": step,
                "files": self._write_rank_files(draft, tensors),
                FROZEN: self._frozen,
                "content": content,
                "config": self._config,
            }
            self._channel.on_main(lambda: self._publish(draft, manifest))

    def _write_frozen(self, frozen: dict[str, Tensor]) -> None:
        with self._draft(FROZEN) as draft:
            self._frozen = self._write_rank_files(draft, frozen, narrows=True)
            self._channel.on_main(lambda: self._publish_frozen(draft))
        self._stamps_of_frozen = self._stamp_frozen()

    @contextmanager
    def _draft(self, name: str) -> Iterator[Path]:
        """Yields the path of a hidden folder, which is removed if writing it fails."""
        with self._channel.failing_together():
            draft = self._root / f".draft_{name}"
        self._channel.on_main(self._remove_leftovers)
        try:
            yield draft
        except (RunError, OSError):
            shutil.rmtree(draft, ignore_errors=True)
            raise

    def _write_rank_files(
        self, folder: Path, tensors: dict[str, Tensor], narrows: bool = False
    ) -> dict[str, Any]:
        """Writes this rank's file, freeing each tensor in turn. Returns each file's size and checksum."""
        with self._channel.failing_together():
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"rank_{self._channel.rank:04d}.safetensors"
            metadata = narrow(tensors) if narrows else None
            meta_tensors = {name: tensor.to("meta") for name, tensor in tensors.items()}
            digest = write_durably(path, serialised(LazyTensors(meta_tensors, tensors.pop), metadata))
            entry = {"bytes": path.stat().st_size, "sha256": digest}
        return dict(self._channel.gather((path.name, entry)))

    def _publish_frozen(self, draft: Path) -> None:
        """Moves the frozen weights into place. Any that are there are damaged, or belong to no checkpoint."""
        sync(draft)
        shutil.rmtree(self._root / FROZEN, ignore_errors=True)
        draft.rename(self._root / FROZEN)
        sync(self._root)  # A model file may need them before any checkpoint does.

    def _remove_leftovers(self) -> None:
        for folder in [*self._root.glob(".draft_*"), *self._root.glob(".old_*")]:
            shutil.rmtree(folder, ignore_errors=True)

    def _publish(self, draft: Path, manifest: dict[str, Any]) -> None:
        """Completes a checkpoint and gives it its name. Only then are old ones removed."""
        signed = {**manifest, "sha256": _digest(manifest)}
        write_durably(draft / "manifest.json", json.dumps(signed, indent=2).encode())
        # A step is saved a second time if a script has changed the weights since.
        publish(draft, self._root / f"step_{manifest['step']:08d}")
        sync(self._root.parent)  # The folder of the checkpoints may be new too.
        self._rotate()
        self._remove_leftovers()

    def _rotate(self) -> None:
        """Marks the checkpoints that are kept for good, and retires the old ones among the others."""
        keep, period = self._options.keep, self._options.keep_every_steps
        folders = list_checkpoints(self._root)
        for folder in folders:
            # The mark outlasts this start, whose command may be the only one that gives the period.
            if period and step_of(folder) > 0 and step_of(folder) % period == 0 and not is_kept(folder):
                (folder / KEEP).touch()
        for old in folders[:-keep] if keep else ():
            if not is_kept(old):
                retire(old)
