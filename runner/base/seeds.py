"""Seeds for random draws, derived from what each draw is for."""

import hashlib


def derive_key(*parts: int | str) -> int:
    """A 63-bit seed that depends on all of `parts`, and on nothing else."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
