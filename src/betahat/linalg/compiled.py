"""Loops that BLAS cannot do, compiled by Numba when they are first called."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_lock = threading.Lock()


class _Kernel:
    """Stands in for a function until it is needed, because importing Numba is slow."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options = function, options
        self._dispatcher: Any = None

    def _load(self) -> Any:
        with _lock:
            if self._dispatcher is None:
                from numba import njit

                options = _OPTIONS | self._options
                try:
                    self._dispatcher = njit(cache=True, **options)(self._function)
                except RuntimeError:  # no folder for the cache can be written
                    self._dispatcher = njit(**options)(self._function)
        return self._dispatcher

    @property
    def _numba_type_(self) -> Any:
        """What Numba takes this object for, when another kernel calls it."""
        return self._load()._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        return (self._dispatcher or self._load())(*arguments)


@overload
def compiled(function: F, /) -> F: ...
@overload
def compiled(**options: Any) -> Callable[[F], F]: ...
def compiled(function: Any = None, /, **options: Any) -> Any:
    """Compile a function of arrays and numbers: `@compiled`, or `@compiled(fastmath=True)`.

    A kernel releases the GIL, divides by zero as NumPy does, takes its arguments by position, and
    may call the kernels of its own file. It cannot be interrupted, so it should return often.

    The machine code is cached in `NUMBA_CACHE_DIR`, beside the source, or in the user's cache
    folder: the first that can be written. If none can, each process compiles for itself.
    """
    if function is None:
        return functools.partial(compiled, **options)
    return cast(Any, _Kernel(function, options))
