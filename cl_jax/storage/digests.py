"""The digests of 8 bytes that stand for examples and values in a classifier's folder. They must never change."""

import hashlib

import numpy as np


def digest_of(content: bytes) -> int:
    """Return 8 bytes of BLAKE2b as a number."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def combined(first: np.ndarray, second: np.ndarray | np.uint64 | int) -> np.ndarray:
    """Return a digest of each pair of 64-bit numbers, by the output function of SplitMix64 (Steele et al., 2014)."""
    x = first.astype(np.uint64)
    for addend in (0, second):
        x = x + np.asarray(addend).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
        x ^= x >> 31
    return x


def ranks_among_equals(keys: np.ndarray) -> np.ndarray:
    """Return how many equal keys come before each."""
    order = np.argsort(keys, kind="stable")
    first_equal = np.searchsorted(keys[order], keys[order])
    ranks = np.empty(len(keys), np.int64)
    ranks[order] = np.arange(len(keys)) - first_equal
    return ranks
