"""Numbers to the precision that they deserve, and clauses joined as sentences."""

from __future__ import annotations

import math
from collections.abc import Sequence

from betahat.wording import amount, number

# Beyond this many, predictors are not named one by one.
MOST_NAMED = 4


def figures(values: Sequence[float], interval: Sequence[float]) -> list[str]:
    """Numbers to the precision that an estimate and its `interval` deserve.

    That is two digits of the margin of error, and at most six of the estimate.
    """
    estimate, low, high = interval
    margin = min(high - estimate, estimate - low)
    if not (math.isfinite(margin) and margin > 1e-5 * abs(estimate)):
        return [amount(value, 6 if margin >= 0 else 3) for value in values]
    decimals = 1 - math.floor(math.log10(margin))
    return [_figure(value, decimals) for value in values]


def ratio_figures(values: Sequence[float]) -> list[str]:
    """A ratio and its interval. A wide one is lopsided, and deserves only two digits."""
    _, low, high = values
    return [amount(value, 2) for value in values] if high > 100 * low else figures(values, values)


def _figure(value: float, decimals: int) -> str:
    """So many decimals, but never fewer than two digits, and an exponent only at the extremes."""
    if not 1e-7 <= abs(value) < 1e15:
        return number(value, max(min(decimals + _digits(value), 6), 2))
    decimals = max(decimals, 2 - _digits(value))
    return f"{round(value, min(decimals + 1, 0)) if decimals < 0 else value:,.{max(decimals, 0)}f}"


def _digits(value: float) -> int:
    return math.floor(math.log10(abs(value))) + 1 if value and math.isfinite(value) else 0


def explained(r2: float) -> str:
    """R² as a percentage, which is not rounded up to 100."""
    return "over 99.9%" if 0.999 < r2 < 1 else f"{r2:.1%}"


def sentence(*clauses: str) -> str:
    """The clauses that are not empty, with commas, a capital and a full stop."""
    text = ", ".join(filter(None, clauses))
    return f"{text[0].upper()}{text[1:]}."
