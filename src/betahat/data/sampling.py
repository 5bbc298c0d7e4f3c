"""A random sample of rows that does not depend on how they are cut into blocks."""

from __future__ import annotations

import numpy as np

from betahat.arrays import Array, Indices


def row_uniforms(positions: Indices, seed: int) -> Array:
    """A uniform number for each row that depends only on its place.

    It is that element of the SplitMix64 sequence (Steele, Lea and Flood 2014).
    """
    start = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    z = start + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> 31)) / 2.0**64


class RowSample:
    """A random sample: the `size` rows with the smallest `row_uniforms`. Samples add over blocks.

    Attributes:
        values: What was kept of them, with the rows along the last axis, in their own order.
    """

    def __init__(self, drawn: Array, values: Array, size: int) -> None:
        kept = np.sort(np.argpartition(drawn, size)[:size]) if len(drawn) > size else slice(None)
        self._drawn, self.values, self._size = drawn[kept], values[..., kept], size

    def __add__(self, other: RowSample) -> RowSample:
        values = np.concatenate([self.values, other.values], axis=-1)
        return RowSample(np.concatenate([self._drawn, other._drawn]), values, self._size)
