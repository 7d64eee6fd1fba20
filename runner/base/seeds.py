"""Derives the seed of each random draw from its purpose, so that no generator state has to be saved."""

from collections.abc import Iterable
from hashlib import blake2b


def derive_key(*parts: int | str) -> int:
    """Returns a 63-bit seed that depends only on `parts`, and is the same in every process.

    For example, `np.random.default_rng(derive_key(draw.update_key, "noise"))` gives a generator that is
    independent of those for other updates and other purposes.
    """
    digest = blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def derive_keys(key: int, name: str, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Returns `derive_key(key, name, *pair)` for each pair, but faster."""
    start, from_bytes = f"{key}\0{name}\0".replace("%", "%%").encode() + b"%d\0%d", int.from_bytes
    return [from_bytes(blake2b(start % pair, digest_size=8).digest(), "little") >> 1 for pair in pairs]
