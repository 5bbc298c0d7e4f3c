"""Options of the form `NAME=...` whose names may themselves hold an `=`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Annotated

from cyclopts import Parameter

from betahat.cli.options import Words
from betahat.errors import BetahatError

VariableLabels = Annotated[Words, Parameter(help='What to call variables: `"TV=TV budget"`.')]
# `--units` is taken: it counts a file's rows of units.
VariableUnits = Annotated[Words, Parameter(name="--measured-in", help="Their units: `weight=kg`.")]
# Where an `=` is part of a name or a label: `ns(x, df=3)`, "Sex (1 = male)" or "BMI >= 30".
_OWN_SIGNS = re.compile(r"\([^()]*\)|\[[^][]*\]|\s[<>]=")


def by_name(pairs: Sequence[str] | None) -> dict[str, str]:
    """`NAME=WORDS` arguments, cut at the last `=` that belongs to neither of them."""
    words = {}
    for pair in pairs or ():
        cut = _OWN_SIGNS.sub(lambda found: " " * len(found[0]), pair).rfind("=")
        if cut < 0:
            raise BetahatError(f'`{pair}` should be a name and words for it, as in "weight=kg".')
        words[pair[:cut].strip()] = pair[cut + 1 :]
    return words


def named_numbers(pairs: Sequence[str]) -> dict[str, list[float]]:
    """`NAME=NUMBER,NUMBER` arguments, cut at the last `=`. A number may be a fraction: `-1/3`."""
    values = {}
    for name, sign, given in (pair.rpartition("=") for pair in pairs):
        try:
            numbers = [float(Fraction(item)) for item in given.split(",")]
        except (ValueError, ArithmeticError):
            numbers = []
        if not (name.strip() and numbers):
            raise BetahatError(
                f"`{name}{sign}{given}` should be a name and numbers, such as a=1,-1/2."
            )
        values[name.strip()] = numbers
    return values
