"""Checks that rows which are read again are the same rows, in the same order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from betahat.arrays import Array
from betahat.data.block import Block, Labels
from betahat.data.columns import IN_PLACE, Deferred
from betahat.errors import BetahatError

P = ParamSpec("P")
T = TypeVar("T")

# Unused columns are remembered whole up to this many cells, and beyond it by a sample of rows.
_MOST_REMEMBERED, _SAMPLED_ROWS = 2**20, 1024
_CHECKED_ROWS = 2**12
_ARROW_NUMBERS = {"double", "float", "int64", "int32", "int16", "int8"}
_SHARED_WITH_NUMPY = {*IN_PLACE, pl.Datetime, pl.Duration}
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_CALL: ContextVar[object | None] = ContextVar("call", default=None)


def _changed(name: str) -> BetahatError:
    return BetahatError(
        f"The column `{name}` was changed after the fit, so the table no longer holds the rows "
        "that were fitted. Fit again, or fit to a copy."
    )


def _multipliers(start: int, size: int) -> NDArray[np.uint64]:
    """An odd number for each position, with no pattern that a reordering could keep."""
    mixed = np.arange(start + 1, start + size + 1, dtype=np.uint64) * _GOLDEN
    mixed ^= mixed >> 29
    mixed *= _GOLDEN
    return np.asarray((mixed ^ mixed >> 32) | 1, np.uint64)


@cache
def _checksum_weights() -> tuple[Array, NDArray[np.uint64]]:
    """The weights of a checksum of numbers, and of one of their bits."""
    whole = _multipliers(0, _CHECKED_ROWS)
    return whole / 2.0**64 + 0.5, whole


@contextmanager
def one_call() -> Iterator[None]:
    """A context in which none of the user's code runs, so that each block is checked only once."""
    token = _CALL.set(_CALL.get() or object())
    try:
        yield
    finally:
        _CALL.reset(token)


def in_one_call(function: Callable[P, T]) -> Callable[P, T]:
    """The function, run within `one_call`."""

    @wraps(function)
    def within(*args: P.args, **kwargs: P.kwargs) -> T:
        with one_call():
            return function(*args, **kwargs)

    return within


def current_call() -> object | None:
    """What stands for the enclosing `one_call`, to be handed to the threads of a pass."""
    return _CALL.get()


class Borrowed:
    """A column that is read in place from the user's table, and refused once it has changed.

    A checksum is a weighted sum of the values, so it also shows that all are finite.
    Read it with BLAS on one thread, since more would round the sum differently.
    """

    def __init__(self, name: str, values: NDArray[Any] | Deferred) -> None:
        self._name, self._values = name, values
        self._checksums: dict[tuple[int, int], bytes] = {}
        self._block_sizes: set[int] = set()
        self._checked: dict[tuple[int, int], tuple[object, bool]] = {}  # in which call, and finite
        # Doubles that lie together are checked at once, which spares a call for each block.
        self._whole = (
            isinstance(values, np.ndarray) and values.flags.c_contiguous and values.dtype == float
        )
        self._finite = False

    def read(self, start: int, stop: int, call: object = None) -> tuple[NDArray[Any], bool]:
        """The values in these rows, and whether they are known to be finite."""
        if self._whole:
            return self._values[start:stop], self._finite
        values = np.ascontiguousarray(self._values[start:stop])
        return values, self._check(start, values, call)

    def is_ready(self, block_size: int, call: object) -> bool:
        """Whether `expect` has nothing to do."""
        if not self._whole:
            return block_size in self._block_sizes
        return call is not None and any(seen is call for seen, _ in self._checked.values())

    def expect(self, block_size: int, call: object = None) -> None:
        """Before a pass. Blocks of a new size have no checksums, so the old ones are checked."""
        if self._whole:
            self._finite = self._check(0, self._values[:], call)
        else:
            for start, stop in list(self._checksums):
                self.read(start, stop, call)
            self._block_sizes.add(block_size)

    def _check(self, start: int, values: NDArray[Any], call: object) -> bool:
        span = start, start + len(values)
        checked_in, finite = self._checked.get(span, (None, False))
        if call is None or checked_in is not call:
            checksums, finite = _checksums(values)
            if self._checksums.setdefault(span, checksums) != checksums:
                raise _changed(self._name)
            self._checked[span] = call, finite
        return finite


def _checksums(values: NDArray[Any]) -> tuple[bytes, bool]:
    """A weighted sum of each run of values or, if some are not finite, of their bits."""
    values, cut = values.astype(float, copy=False), len(values) - len(values) % _CHECKED_ROWS

    def sums(values: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
        runs, rest = values[:cut].reshape(-1, _CHECKED_ROWS), values[cut:]
        return np.append(runs.dot(weights), rest.dot(weights[: len(rest)]))

    fractions, whole = _checksum_weights()
    with np.errstate(all="ignore"):
        finite = bool(np.isfinite(found := sums(values, fractions)).all())
    return (found if finite else sums(values.view(np.uint64), whole)).tobytes(), finite


class Snapshot:
    """What a user's table held at the fit, against which to check columns that are read later."""

    def __init__(self, fetch: Callable[[str], Any], names: Sequence[str], height: int) -> None:
        self._fetch, self._object_step = fetch, max(height // _SAMPLED_ROWS, 1)
        self._step = 1 if height * len(names) <= _MOST_REMEMBERED else self._object_step
        self._samples = {name: self._sample(name) for name in names}
        self._copies: dict[str, tuple[NDArray[Any] | Deferred, NDArray[Any]]] = {}

    def _sample(self, name: str) -> bytes | str | None:
        """Evenly spaced cells of a column; None if only betahat or Polars can reach its memory."""
        try:
            values = self._fetch(name)
        except BetahatError:  # which is for whoever uses the column to hear
            return None
        if not isinstance(values, pl.Series) and str(getattr(values, "type", "")) in _ARROW_NUMBERS:
            values = pl.Series(values)
        if isinstance(values, pl.Series):
            if type(values.dtype) not in _SHARED_WITH_NUMPY:
                return None
            if self._step > 1 and (values.has_nulls() or values.n_chunks() > 1):
                return values.gather_every(self._step).to_numpy().tobytes()  # not converted whole
            return values.to_numpy()[:: self._step].tobytes()
        values = getattr(values, "values", values) if hasattr(values, "iloc") else values
        if isinstance(values, np.ndarray) and values.dtype != object:
            return values[:: self._step].tobytes()
        if hasattr(values, "codes"):
            return bytes(values.codes[:: self._step].tobytes())
        if isinstance(values, np.ndarray) or hasattr(values, "isna"):
            return repr(values[:: self._object_step].tolist())
        return None

    def copy(self, name: str, values: NDArray[Any] | Deferred) -> NDArray[Any]:
        """A private copy of a column."""
        self._copies[name] = values, values[:].copy()
        return self._copies[name][1]

    def check(self, names: Iterable[str]) -> None:
        """Refuse to read these columns if they, or those that were copied, have changed."""
        for name in names:
            if name in self._samples and self._sample(name) != self._samples[name]:
                raise _changed(name)
        for name, (original, copied) in list(self._copies.items()):
            if not np.array_equal(original[:], copied, equal_nan=True):
                raise _changed(name)


def digest(block: Block) -> Counter[str]:
    """For each column, a checksum of its values and their positions. These add over blocks."""
    multipliers, digests = _multipliers(block.start, block.size), Counter[str]()
    for name, values in block.columns.items():
        if isinstance(values, Labels):
            bits = values.spread(values.levels.hash().to_numpy(), np.uint64(0))
        else:
            bits = np.ascontiguousarray(values, float).view(np.uint64)
        # Small whole numbers differ only in their high bits, which a product would lose.
        digests[name] = int(np.einsum("i,i", bits ^ bits >> 32, multipliers))
    return digests


class PassDigests:
    """Each column's digest at its first pass, for a query that is run again in every pass."""

    def __init__(self, query: str, remedy: str) -> None:
        self._query, self._remedy = query, remedy
        self._first: dict[str, int] = {}

    def check(self, digests: Mapping[str, int]) -> None:
        """Refuse a pass whose `digest`s, added up, are not those of the first."""
        found = {name: total % 2**64 for name, total in digests.items()}
        if any(self._first.get(name, total) != total for name, total in found.items()):
            raise BetahatError(
                f"The {self._query} gave other rows, or the same rows in another order, than on "
                f"its first pass. Fit again once its files have stopped changing. {self._remedy}"
            )
        self._first |= found
