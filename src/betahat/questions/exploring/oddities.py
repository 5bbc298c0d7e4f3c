"""What deserves a look in a table before it is modelled: gaps, IDs, codes and near copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from betahat.arrays import Array
from betahat.data.block import Kind
from betahat.data.levels import case_twins, text_to_numbers
from betahat.formula.syntax import quote_name
from betahat.questions.exploring.profile import Profile
from betahat.wording import amount, counted, listing

_OVERLAP = 0.9
_MOST_CODES = 6
# Numbers that often stand for a missing value.
_SENTINELS = (-9999, -999, -99, -9, 99, 999, 9999, 99999)


def oddities(name: str, kind: Kind, found: Profile, n: int) -> Iterator[str]:
    """Notes on one column of a table of `n` rows."""
    levels, moments = found.levels, found.moments
    if found.n < n * 0.8:
        yield f"`{name}` is missing in {1 - found.n / n:.0%} of rows, which a model using it loses."
    if levels is not None and len(levels) == 1:
        yield f"`{name}` is always {levels.labels[0]}, so it can explain nothing."
    elif kind == "text" and found.n:
        yield from _text_oddities(name, found)
    elif kind == "number" and moments and moments.n:
        if moments.n < found.n:
            yield f"`{name}` is infinite in {counted(found.n - moments.n, 'row')}. Correct those."
        yield from _number_oddities(name, found, moments.low, moments.high)


def _text_oddities(name: str, found: Profile) -> Iterator[str]:
    if (levels := found.levels) is not None:
        words = np.isnan(text_to_numbers(levels.values))
        if 0 < levels.counts[words].sum() < found.n / 2:
            strays = listing(map(repr, levels.values.filter(words)), quote="", most=4)
            yield f"`{name}` is mostly numbers, but has {strays}. Correct those cells."
            return
        if twins := case_twins(levels):
            yield f"`{name}` has {listing(map(repr, twins), quote='')}, which may be one level."
    if found.like_id and found.n >= 10:
        yield f"`{name}` differs in every row, like an ID. Leave it out of models."


def _number_oddities(name: str, found: Profile, low: float, high: float) -> Iterator[str]:
    levels, (q1, _, q3) = found.levels, found.quartiles
    words = name.casefold().replace(".", " ").replace("_", " ").split()
    named = (bool(words) and words[-1] in ("id", "code", "zip", "postcode")) or name.endswith("ID")
    if found.like_id and found.n >= 10 and (named or high - low < 1.2 * found.n):
        yield f"`{name}` numbers the rows, like an ID. Unless it is a time, leave it out of models."
    elif found.whole and levels and (2 < len(levels) <= min(_MOST_CODES, found.n / 5) or named):
        yield (
            f"`{name}` has {len(levels):,} whole values. If they are codes rather than amounts, "
            f"write factor({quote_name(name)})."
        )
    for extreme in (low, high):
        if extreme in _SENTINELS and max(q1 - extreme, extreme - q3) > 5 * (q3 - q1) and low < high:
            yield (
                f"`{name}` has the value {amount(extreme)}, far from the rest. If that stands for "
                "missing, say so with `read(path, missing=...)`."
            )


def overlaps(names: Sequence[str], matrix: Array, response: str | None) -> Iterator[str]:
    """A note on the close pairs in a `matrix` of correlations, the response's aside."""
    pairs = [
        f"`{names[j]}` with `{names[k]}` ({matrix[j, k]:.2f})"
        for j, k in zip(*np.nonzero(np.triu(np.abs(matrix) >= _OVERLAP, 1)), strict=True)
        if response not in (names[j], names[k])
    ]
    if pairs:
        yield (
            f"Some columns move closely together: {listing(pairs, quote='', most=5)}. A model with "
            "both cannot tell their slopes well apart."
        )
