"""The array types that every layer shares."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]

EPSILON = 2.0**-52

_A = TypeVar("_A", bound=NDArray[Any])


def frozen(array: _A) -> _A:
    """The same array, made read-only, which a frozen dataclass does not do for its fields."""
    array.setflags(write=False)
    return array
