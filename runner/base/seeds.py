"""Derives the seed of each random draw from its purpose, so that no generator state has to be saved."""

import hashlib


def derive_key(*parts: int | str) -> int:
    """Returns a 63-bit seed that depends only on `parts`, and is the same in every process.

    For example, `np.random.default_rng(derive_key(draw.update_key, "noise"))` gives a generator that is
    independent of those for other updates and other purposes.
    """
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
