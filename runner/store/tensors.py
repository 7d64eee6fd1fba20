"""Named tensors in safetensors files."""

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.parameter import is_lazy

from runner.base.heartbeat import beat
from runner.parallel.lazy_tensors import LazyTensors
from runner.store.files import DamagedFile

_LARGE_BYTES = 1 << 18


def snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the host, which training cannot change. It empties `tensors`, to hold each only once."""
    layout = torch.contiguous_format
    return {
        name: tensors.pop(name).detach().to("cpu", copy=True, memory_format=layout) for name in list(tensors)
    }


def unread(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    return tensors.unread if isinstance(tensors, LazyTensors) else tensors


@functools.cache
def _type_name(dtype: torch.dtype) -> str | None:
    """As the format spells it, if it has this type."""
    with suppress(KeyError, ValueError):
        return json.loads(safetensors.torch.save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]
    return None


def can_be_saved(value: object) -> bool:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not is_lazy(value)
    return is_dense and _type_name(value.dtype) is not None  # type: ignore[attr-defined]


def serialised(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> Iterator[Any]:
    """A safetensors file in parts, a tensor at a time. The library's own writers give no hold on the file."""
    blanks = unread(tensors)
    names, end = sorted(blanks, key=lambda name: (-blanks[name].element_size(), name)), 0
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    for name in names:
        tensor, start, end = blanks[name], end, end + blanks[name].nbytes
        header[name] = {
            "dtype": _type_name(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        if blanks[name].numel():
            yield _bytes_of(tensors[name])


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(json.dumps([name, _type_name(tensor.dtype), tensor.shape]).encode())
        digest.update(_bytes_of(tensor) if tensor.numel() else b"")
        beat()
    return digest.hexdigest()


class _File:
    def __init__(self, path: Path) -> None:
        try:
            self._path, self._inode, self.opened = path, path.stat().st_ino, safe_open(path, "pt")
            names = self.opened.keys()
            self.mapped = {name: self.opened.get_tensor(name) for name in names}
        except (OSError, SafetensorError) as error:
            raise DamagedFile(f"{path} is no readable safetensors file ({error}).") from error

    def read(self, key: str, index: tuple[slice, ...]) -> Tensor:
        tensor = self.mapped[key]
        # What is read stays resident as long as its mapping, so a large tensor gets one of its own.
        with suppress(OSError, SafetensorError):
            if tensor.nbytes > _LARGE_BYTES:
                again = safe_open(self._path, "pt")
                tensor = again.get_tensor(key) if self._path.stat().st_ino == self._inode else tensor
        return (tensor[index] if tensor.ndim else tensor).clone()


class SavedTensors(LazyTensors):
    """Its `unread` tensors are mapped from the files, and so have the values too. A later file wins."""

    def __init__(self, paths: Iterable[Path] = (), places: Mapping[str, tuple[_File, str]] = {}) -> None:
        self._places, self.metadata = dict(places), dict[str, str]()
        for file in map(_File, paths):
            self._places |= {name: (file, name) for name in file.mapped}
            self.metadata |= file.opened.metadata() or {}
        self.unread = {name: file.mapped[key] for name, (file, key) in self._places.items()}

    def within(self, *folders: str) -> "SavedTensors":
        """Those named `folder/...`, without that prefix. A later folder wins."""
        pairs = ((f"{folder}/", name) for folder in folders for name in self._places)
        return SavedTensors(
            (), {n.removeprefix(start): self._places[n] for start, n in pairs if n.startswith(start)}
        )

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        file, key = self._places[name]
        return file.read(key, index)

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name, ())


def read_part(saved: Mapping[str, Tensor], name: str, index: tuple[slice, ...]) -> Tensor:
    """From a file, no more than `index` selects is read, and a scalar is read whole."""
    return saved.read(name, index) if isinstance(saved, SavedTensors) else saved[name][index]


def prefixed(folder: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{folder}/{name}": tensor for name, tensor in tensors.items()}
