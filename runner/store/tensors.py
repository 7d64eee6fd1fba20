"""Writes and reads named tensors in safetensors files, one tensor at a time."""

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
_NARROWED = "narrowed"
"""The entry of a file's metadata with the true type of each tensor that is stored in a narrower one."""
_FLOATS = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)}


def snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns copies on the host, which training cannot change. It empties `tensors`, to save memory."""
    layout = torch.contiguous_format
    return {
        name: tensors.pop(name).detach().to("cpu", copy=True, memory_format=layout) for name in list(tensors)
    }


def unread(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Returns tensors with the same shapes and types, without fetching those of a `LazyTensors`."""
    return tensors.unread if isinstance(tensors, LazyTensors) else tensors


@functools.cache
def _type_name(dtype: torch.dtype) -> str | None:
    """Returns the name that safetensors gives `dtype`, or None if the format has no such type."""
    with suppress(KeyError, ValueError):
        return json.loads(safetensors.torch.save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]
    return None


def can_be_saved(value: object) -> bool:
    """Tells whether a value is a tensor that a safetensors file can hold."""
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not is_lazy(value)
    return is_dense and _type_name(value.dtype) is not None  # type: ignore[attr-defined]


def serialised(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> Iterator[Any]:
    """Yields the bytes of a safetensors file: the header, and then one tensor at a time.

    The library's own writers need all tensors in memory, and let the caller neither hash nor sync the file.
    """
    described = unread(tensors)
    # With the widest types first, every tensor is aligned.
    names = sorted(described, key=lambda name: (-described[name].element_size(), name))
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        tensor = described[name]
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": _type_name(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        if described[name].numel():
            yield _bytes_of(tensors[name])


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    """Tells whether two tensors have the same type, shape and bits. Unlike `==`, it tells -0 from 0."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    beat()
    return not first.numel() or bool((_bytes_of(first) == _bytes_of(second)).all())


def narrow(tensors: dict[str, Tensor]) -> dict[str, str]:
    """Replaces each floating-point tensor by the narrowest type that holds it exactly.

    Weights that were published in bfloat16 and are held in float32 thus take their published size. Returns
    the metadata with which `SavedTensors` reads them in their true types.
    """
    types = {}
    for name, tensor in tensors.items():
        for dtype in _FLOATS.values() if str(tensor.dtype) in _FLOATS else ():
            if dtype.itemsize < tensor.itemsize and have_same_bits(tensor.to(dtype).to(tensor.dtype), tensor):
                tensors[name], types[name] = tensor.to(dtype), str(tensor.dtype)
                break
    return {_NARROWED: json.dumps(types, sort_keys=True)} if types else {}


def checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    """Returns the SHA-256 of a model file's header and of each tensor's name, type, shape and values."""
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        digest.update(json.dumps([name, _type_name(tensor.dtype), tensor.shape]).encode())
        digest.update(_bytes_of(tensor) if tensor.numel() else b"")
        beat()
    return digest.hexdigest()


class _File:
    """One memory-mapped safetensors file."""

    def __init__(self, path: Path) -> None:
        try:
            self._path, self._inode = path, path.stat().st_ino
            self.opened = safe_open(path, "pt")
            names = self.opened.keys()
            self.mapped = {name: self.opened.get_tensor(name) for name in names}
            self.unread = dict(self.mapped)
            for name, dtype in json.loads((self.opened.metadata() or {}).get(_NARROWED, "{}")).items():
                self.unread[name] = self.mapped[name].to("meta", _FLOATS[dtype])
        except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedFile(f"{path} is not a readable safetensors file ({error}).") from error

    def read(self, key: str, index: tuple[slice, ...]) -> Tensor:
        tensor = self.mapped[key]
        # Pages that were read stay in memory as long as their mapping, so a large tensor gets its own.
        with suppress(OSError, SafetensorError):
            if tensor.nbytes > _LARGE_BYTES:
                again = safe_open(self._path, "pt")
                tensor = again.get_tensor(key) if self._path.stat().st_ino == self._inode else tensor
        return (tensor[index] if tensor.ndim else tensor).to(self.unread[key].dtype, copy=True)


class SavedTensors(LazyTensors):
    """The tensors of some safetensors files, read on demand. If a name repeats, the later file wins."""

    def __init__(self, paths: Iterable[Path] = (), places: Mapping[str, tuple[_File, str]] = {}) -> None:
        self._places = dict(places)
        self.metadata: dict[str, str] = {}
        for file in map(_File, paths):
            self._places |= {name: (file, name) for name in file.mapped}
            self.metadata |= file.opened.metadata() or {}
        self.unread = {name: file.unread[key] for name, (file, key) in self._places.items()}
        self.mapped = {name: file.mapped[key] for name, (file, key) in self._places.items()}
        """The memory-mapped values, in the types in which they are stored. See `narrow`."""

    def joined(self, other: "SavedTensors", names: Iterable[str]) -> "SavedTensors":
        """Returns these tensors, and those of `other` that have the `names`."""
        return SavedTensors((), self._places | {name: other._places[name] for name in names})

    def within(self, *folders: str) -> "SavedTensors":
        """Returns the tensors named `folder/...`, without that prefix. A later folder wins."""
        places: dict[str, tuple[_File, str]] = {}
        for prefix in (f"{folder}/" for folder in folders):
            places |= {
                name.removeprefix(prefix): at for name, at in self._places.items() if name.startswith(prefix)
            }
        return SavedTensors((), places)

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        """Reads the entries of a tensor that `index` selects. A scalar is read whole."""
        file, key = self._places[name]
        return file.read(key, index)

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name, ())


def read_part(saved: Mapping[str, Tensor], name: str, index: tuple[slice, ...]) -> Tensor:
    """Returns `saved[name][index]`. From a file, it reads no more than `index` selects."""
    return saved.read(name, index) if isinstance(saved, SavedTensors) else saved[name][index]


def prefixed(folder: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors under the names `folder/...`."""
    return {f"{folder}/{name}": tensor for name, tensor in tensors.items()}
