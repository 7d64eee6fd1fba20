"""Named tensors in safetensors files."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from runner.store.files import DamagedFile


def snapshot(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the host, which training can no longer change."""
    layout = torch.contiguous_format
    return {
        name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in tensors.items()
    }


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

    def __getitem__(self, name: str) -> Tensor:
        file, key = self._places[name]
        return file.get_tensor(key).clone()

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def prefixed(folder: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{folder}/{name}": tensor for name, tensor in tensors.items()}
