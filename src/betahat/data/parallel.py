"""An ordered map over threads, with BLAS held to one thread inside."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np

from betahat.errors import BetahatError

T = TypeVar("T")
U = TypeVar("U")

_REUSED_BYTES = 24 * 2**20
_NAME = "betahat"


def thread_count() -> int:
    """`BETAHAT_THREADS` if it is set, or else the cores that this process may use."""
    if asked := os.environ.get("BETAHAT_THREADS"):
        if not asked.isdecimal() or int(asked) < 1:
            raise BetahatError(f"BETAHAT_THREADS must be 1 or more, not {asked!r}.")
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(threads: int, process: int) -> Any:
    """One pool for each process, because a forked child inherits no threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(threads, _NAME)


@cache
def _reuse_memory() -> None:
    """Once glibc has seen a large array freed, it keeps smaller ones for reuse.

    Until then each block's arrays come from the system afresh, which costs more than their sums.
    """
    np.empty(_REUSED_BYTES, np.uint8)


class _BlasLimit:
    """The limit is global, so overlapping passes share it and the last one out lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._controller: Any = None
        self._limit: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._controller is None:
                from threadpoolctl import ThreadpoolController

                self._controller = ThreadpoolController().select(user_api="blas")
            if not self._users:
                self._limit = self._controller.limit(limits=1)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.restore_original_limits()


single_threaded_blas = _BlasLimit()


def thread_map(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map` on the pool. Results keep their order, so sums do not depend on the thread count.

    Only a few items are under way at once, which bounds memory and lets Ctrl-C through.
    """
    threads = thread_count()
    _reuse_memory()
    with single_threaded_blas():
        if threads == 1 or threading.current_thread().name.startswith(_NAME):
            yield from map(function, items)
            return
        pool = _pool(threads, os.getpid())
        pending: deque[Any] = deque()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * threads:
                    yield _result(pending.popleft())
            while pending:
                yield _result(pending.popleft())
        finally:
            for future in pending:
                future.cancel()


def _result(future: Any) -> Any:
    """Ctrl-C may reach another thread, and then it does not end a wait that has no time limit."""
    while not future.done():
        with suppress(TimeoutError):
            future.exception(timeout=0.1)
    return future.result()


def add(a: Any, b: Any) -> Any:
    """The merge of two blocks' measurements: a + b, item by item for plain tuples and lists."""
    if type(a) in (tuple, list):
        return type(a)(map(add, a, b))
    return a + b
