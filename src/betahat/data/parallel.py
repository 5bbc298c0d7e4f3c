"""An ordered map over threads, with BLAS held to one thread inside."""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, TypeVar

import numpy as np
import polars as pl

from betahat.errors import BetahatError

T = TypeVar("T")
U = TypeVar("U")

_REUSED_BYTES = 24 * 2**20
_NAME = "betahat"
_IMPORTED_BY = os.getpid()
_PROBE_SECONDS = 2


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


def check_not_forked() -> None:
    """Refuse to work in a forked process in which Polars would wait for ever."""
    if not _polars_answers(os.getpid()):
        raise BetahatError(
            "This process was forked after Polars had started its threads, so it cannot use "
            'Polars. Start workers with `spawn`: multiprocessing.get_context("spawn").'
        )


@cache
def _polars_answers(process: int) -> bool:
    """Polars does not say whether its threads were lost in a fork, so a child has to try them."""
    workers = sys.modules.get("multiprocessing")
    worker = workers and workers.parent_process() and workers.get_start_method(True) != "spawn"
    if process == _IMPORTED_BY and not worker:
        return True
    query = pl.LazyFrame({"x": [2, 1]}).group_by("x").len().sort("x")
    probe = threading.Thread(target=query.collect, daemon=True)
    probe.start()
    probe.join(_PROBE_SECONDS)
    return not probe.is_alive()


@cache
def _reuse_memory() -> None:
    """Once glibc has seen a large array freed, it keeps smaller ones for reuse.

    Until then each block's arrays come from the system afresh, which costs more than their sums.
    """
    np.empty(_REUSED_BYTES, np.uint8)


class _BlasLimit:
    """The limit is global, so overlapping passes share it and the last one out lifts it."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):  # the thread that held the lock is not in the child
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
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
    check_not_forked()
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


def ahead(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, two items ahead of their use, for a function that has threads of its own.

    One call's threads work while the other call prepares, and memory does not grow with the cores.
    """
    from concurrent.futures import ThreadPoolExecutor

    if thread_count() == 1:
        yield from map(function, items)
        return
    _reuse_memory()
    with ThreadPoolExecutor(2) as pool:
        pending: deque[Any] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2:
                yield _result(pending.popleft())
        yield from map(_result, pending)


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
