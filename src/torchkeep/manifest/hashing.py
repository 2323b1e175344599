"""Computes the one hash of format 1: XXH3, 64 bits, as 16 hex digits."""

import xxhash

DIGITS = 16


def digest(data: bytes | bytearray | memoryview) -> str:
    if len(data) < 1 << 16:
        return xxhash.xxh3_64_hexdigest(data)
    hasher = xxhash.xxh3_64()
    hasher.update(data)  # unlike the one-shot call, this releases the GIL in every version
    return hasher.hexdigest()
