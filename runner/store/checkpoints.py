"""Checkpoints: one safetensors file for each rank and a manifest, published by renaming their folder."""

import hashlib
import json
import logging
import shutil
from collections.abc import Mapping, Set
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from runner.base.errors import InputError, RunError
from runner.parallel.lazy_tensors import LazyTensors
from runner.store.files import DamagedFile, read_json, sync_folder, write_durably
from runner.store.tensors import SavedTensors, serialised, snapshot
from runner.store.upgrade import FORMAT

if TYPE_CHECKING:
    from runner.parallel.world import Channel

log = logging.getLogger(__name__)

FROZEN = "frozen"
"""The folder, beside the checkpoints, with the weights that they have in common."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    content: dict[str, Any]
    """The JSON data that was saved beside the tensors."""
    tensors: SavedTensors
    frozen: dict[str, Any]
    """The entries of the files in `FROZEN` that it needs."""
    frozen_names: Set[str]
    """The tensors that come from those."""


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _matches_its_checksum(manifest: dict[str, Any]) -> bool:
    return manifest.get("sha256") == _digest({key: v for key, v in manifest.items() if key != "sha256"})


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / "manifest.json", "manifest", _matches_its_checksum)
    if any(Path(name).name != name for name in [*manifest["files"], *manifest[FROZEN]]):
        raise DamagedFile(f"{folder / 'manifest.json'} names a file outside its folder.")
    return manifest


def _damage(folder: Path, rank: int = 0, num_ranks: int = 1) -> str | None:
    """What is wrong with the manifest or with this rank's share of the files, if anything."""
    try:
        manifest = read_manifest(folder)
        files = {folder.parent / FROZEN / name: entry for name, entry in manifest[FROZEN].items()}
        files |= {folder / name: entry for name, entry in manifest["files"].items()}
        for path, expected in list(files.items())[rank::num_ranks]:
            if (size := path.stat().st_size) != expected["bytes"]:
                return f"{path} has {size} bytes, not {expected['bytes']}."
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected["sha256"]:
                    return f"{path} does not match its checksum."
    except (DamagedFile, FileNotFoundError) as error:
        return str(error)
    return None


def _open(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)
    frozen, own = manifest[FROZEN], [folder / name for name in manifest["files"]]
    tensors = SavedTensors([*(folder.parent / FROZEN / name for name in frozen), *own])
    frozen_names = tensors.keys() - SavedTensors(own).keys() if frozen else set()
    return Checkpoint(folder, manifest["content"], tensors, frozen, frozen_names)


def read_checkpoint(folder: Path) -> Checkpoint:
    if damage := _damage(folder):
        raise DamagedFile(f"The checkpoint is damaged: {damage}")
    return _open(folder)


def list_checkpoints(root: Path) -> list[Path]:
    """Oldest first."""
    found = [folder for folder in root.glob("step_*") if folder.name[5:].isdecimal()]
    return sorted(found, key=lambda folder: int(folder.name[5:]))


def newest_checkpoint(root: Path, channel: "Channel") -> tuple[Checkpoint | None, list[Path]]:
    """The newest that is whole, and the damaged ones after it. The ranks share the checking."""
    damaged: list[Path] = []
    for name in channel.on_main(lambda: [folder.name for folder in reversed(list_checkpoints(root))]):
        with channel.failing_together():
            own_damage = _damage(root / name, channel.rank, channel.size)
        damage = next(filter(None, channel.gather(own_damage)), None)
        if damage is None:
            return _open(root / name), damaged
        log.warning("Checkpoint %s is damaged, so the one before it is tried: %s", name, damage)
        damaged.append(root / name)
    if damaged:
        raise InputError(
            f"Every checkpoint in {root} is damaged. {damage} Restore one, or move them away to start over."
        )
    return None, []


def set_aside(damaged: list[Path]) -> None:
    """Frees the names of damaged checkpoints, and keeps what is in them."""
    for folder in damaged:
        aside = folder.with_name(f"damaged_{folder.name}")
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)


class CheckpointWriter:
    """Writes in the background, one checkpoint at a time. A failure is raised by the next call."""

    def __init__(self, root: Path, keep: int | None, channel: "Channel", last: Checkpoint | None) -> None:
        self._root, self._keep, self._channel = root, keep, channel
        self._frozen = last.frozen if last else {}
        self._pending: Future[None] | None = None

    def save(
        self,
        step: int,
        tensors: dict[str, Tensor],
        content: Mapping[str, Any],
        frozen: dict[str, Tensor] | None,
    ) -> None:
        """Takes over this rank's tensors, and rank 0's `content`. `frozen` is needed only once."""
        self.wait()
        executor, frozen = ThreadPoolExecutor(1, "checkpoint"), frozen and snapshot(frozen)
        self._pending = executor.submit(
            self._write, step, snapshot(tensors), json.loads(json.dumps(content)), frozen
        )
        executor.shutdown(wait=False)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(
        self, step: int, tensors: dict[str, Tensor], content: dict[str, Any], frozen: dict[str, Tensor] | None
    ) -> None:
        channel, draft = self._channel, self._root / f".draft_{step:08d}"
        channel.on_main(self._remove_leftovers)
        try:
            if frozen is not None:
                self._frozen = self._write_shares(draft, frozen)
                channel.on_main(lambda: self._publish_frozen(draft))
            manifest = {
                "format": FORMAT,
                "step": step,
                "files": self._write_shares(draft, tensors),
                FROZEN: self._frozen,
                "content": content,
            }
            channel.on_main(lambda: self._publish(draft, manifest))
        except (RunError, OSError):
            shutil.rmtree(draft, ignore_errors=True)
            raise

    def _write_shares(self, folder: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Frees each tensor once it is written."""
        with self._channel.failing_together():
            folder.mkdir(parents=True, exist_ok=True)
            path = folder / f"rank_{self._channel.rank:04d}.safetensors"
            blanks = {name: tensor.to("meta") for name, tensor in tensors.items()}
            digest = write_durably(path, serialised(LazyTensors(blanks, tensors.pop)))
            entry = {"bytes": path.stat().st_size, "sha256": digest}
        return dict(self._channel.gather((path.name, entry)))

    def _publish_frozen(self, draft: Path) -> None:
        """One that is there already was left by a start whose checkpoints are gone."""
        sync_folder(draft)
        shutil.rmtree(self._root / FROZEN, ignore_errors=True)
        draft.rename(self._root / FROZEN)

    def _remove_leftovers(self) -> None:
        for folder in [*self._root.glob(".draft_*"), *self._root.glob(".old_*")]:
            shutil.rmtree(folder, ignore_errors=True)

    def _publish(self, draft: Path, manifest: dict[str, Any]) -> None:
        signed = {**manifest, "sha256": _digest(manifest)}
        write_durably(draft / "manifest.json", json.dumps(signed, indent=2).encode())
        sync_folder(draft)
        draft.rename(self._root / f"step_{manifest['step']:08d}")
        sync_folder(self._root)
        for old in list_checkpoints(self._root)[: -self._keep] if self._keep else []:
            # Renamed first, so that a crash leaves no half-deleted checkpoint under a valid name.
            old.rename(old.with_name(f".old_{old.name}"))
        self._remove_leftovers()
