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
from runner.store.files import DamagedFile


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the host, which training can no longer change."""
    layout = torch.contiguous_format
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in tensors.items()
    }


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
    names, end = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name)), 0
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    for name in names:
        tensor, start, end = tensors[name], end, end + tensors[name].nbytes
        header[name] = {
            "dtype": _type_name(tensor.dtype),
            "shape": tensor.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in (name for name in names if tensors[name].numel()):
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


class SavedTensors(Mapping[str, Tensor]):
    """Reads each tensor when it is asked for, so that no rank holds them all."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._places: dict[str, tuple[Any, str]] = {}
        self.metadata: dict[str, str] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise DamagedFile(f"{path} is no readable safetensors file ({error}).") from error
            names = file.keys()
            self._places |= {name: (file, name) for name in names}
            self.metadata |= file.metadata() or {}

    def within(self, folder: str) -> "SavedTensors":
        """Those named `folder/...`, without that prefix."""
        part, prefix = SavedTensors(), f"{folder}/"
        part._places = {n.removeprefix(prefix): at for n, at in self._places.items() if n.startswith(prefix)}
        return part

    def shape(self, name: str) -> tuple[int, ...]:
        """Without reading the values."""
        file, key = self._places[name]
        return tuple(file.get_slice(key).get_shape())

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        file, key = self._places[name]
        return (file.get_slice(key)[index] if index and self.shape(name) else file.get_tensor(key)).clone()

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name, ())

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def read_part(saved: Mapping[str, Tensor], name: str, index: tuple[slice, ...]) -> Tensor:
    """From a file, no more than `index` selects is read, and a scalar is read whole."""
    return saved.read(name, index) if isinstance(saved, SavedTensors) else saved[name][index]


def prefixed(folder: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{folder}/{name}": tensor for name, tensor in tensors.items()}
