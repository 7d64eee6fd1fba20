"""A mapping of tensors that fetches each one on demand, from other ranks or from a file."""

from collections.abc import Callable, Iterator, Mapping

from torch import Tensor


class LazyTensors(Mapping[str, Tensor]):
    """Calls `fetch(name)` whenever a tensor is looked up, so that no rank has to hold all of them at once."""

    def __init__(self, unread: Mapping[str, Tensor], fetch: Callable[[str], Tensor]) -> None:
        self._fetch = fetch
        self.unread = unread
        """Tensors with the same names, shapes and dtypes that take no memory, such as meta tensors."""

    def __getitem__(self, name: str) -> Tensor:
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self.unread

    def __iter__(self) -> Iterator[str]:
        return iter(self.unread)

    def __len__(self) -> int:
        return len(self.unread)
