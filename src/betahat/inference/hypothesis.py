"""The general linear hypothesis, written as on paper."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import special

from betahat import wording
from betahat.arrays import Array
from betahat.data.source import as_names
from betahat.errors import BetahatError, check_choice, check_fraction
from betahat.fit.combination import Combinations
from betahat.fit.fit import Fit, check_fit
from betahat.formula.syntax import Node
from betahat.inference import wald
from betahat.inference.expressions import Expressions, difference
from betahat.inference.names import Names
from betahat.notes import Note, option
from betahat.results import Test

_SIGNS = {"two-sided": 0, "greater": 1, "less": -1}
_MOST_IN_TITLE = 6
_EITHER = 'Give either constraints such as "TV = 2*radio", or K and m by name: K=[[0, 1, -2]].'


@dataclass(frozen=True, eq=False, repr=False)
class OneSidedTest(Test):
    """A test of one constraint against one side. `statistic` is still F, the square of `t`."""

    alternative: str = "greater"
    t: float = 0.0

    @property
    def summary(self) -> str:
        df, p = wording.amount(self.df_denom), wording.p_clause(self.p_value)
        if math.isinf(self.df_denom):
            return f"z = {self.t:.2f}, one-sided {p}"
        return f"t = {self.t:.2f} on {df} df, one-sided {p}"


class _Constraint(NamedTuple):
    """An equation's two sides as written, and (k, c) for left − right = kᵀβ + c."""

    left: str
    right: str
    form: Array

    @property
    def gap(self) -> str:
        """left − right, as written."""
        if self.right == "0":
            return self.left
        bracket = "+" in self.right or "-" in self.right
        return f"{self.left} - ({self.right})" if bracket else f"{self.left} - {self.right}"


def hypothesis(
    fit: Fit,
    *constraints: str | Sequence[str],
    K: Any = None,
    m: Any = None,
    alternative: str = "two-sided",
    level: float = 0.95,
) -> Test:
    """Test linear constraints Kβ = m together, under the fit's covariance V.

    F = (Kβ̂ − m)ᵀ(KVKᵀ)⁻(Kβ̂ − m)/q on q = rank(K) degrees of freedom, as car's
    `linearHypothesis`. The table estimates each constraint's left side minus its right.

    Args:
        fit: Any fit.
        constraints: Such as "TV = 2*radio", "a = b = 0", or "species = 0" for a whole term.
            Without an equals sign, an expression is set to 0.
        K: In place of text, a matrix with a column for each coefficient.
        m: The right sides that go with `K`; zeros by default.
        alternative: For one constraint, "greater" or "less": how the left side compares with
            the right if the constraint is false.
        level: The confidence level of the table's intervals.
    """
    check_fit(fit, "hypothesis")
    alternative = check_choice("alternative", alternative, _SIGNS)
    level = check_fraction("level", level)
    try:
        texts = [text for given in constraints for text in as_names(given)]
    except BetahatError:
        raise BetahatError(_EITHER) from None
    if bool(texts) == (K is not None) or (texts and m is not None):
        raise BetahatError(_EITHER)
    equations = _from_text(fit, texts) if texts else _from_matrix(fit, K, m)
    stated = [f"{left} = {right}" for left, right, _ in equations]
    rows = np.array([equation.form for equation in equations])
    rows[:, -1] *= -1  # [K m]
    each = fit.constrain(rows[:, :-1], rows[:, -1])
    if not each.estimable.all():
        raise wald.not_estimable(fit, stated[int(each.estimable.argmin())])
    independent, notes = _independent(fit, rows, stated)
    joint = fit.constrain(independent[:, :-1], independent[:, -1])
    notes += wald.caveats(fit)
    title = f"Hypothesis: {wording.listing(stated, quote='', most=_MOST_IN_TITLE)}"
    if sign := _SIGNS[alternative]:
        title += f", against {equations[0].left} {'>' if sign > 0 else '<'} {equations[0].right}"
    title += wald.under(fit.covariance)
    table = each.table([equation.gap for equation in equations], level)
    test = wald.joint_test(title, joint, notes=notes, estimates=table)
    if not sign:
        return test
    if len(rows) > 1:
        raise BetahatError("A one-sided alternative needs a single constraint. Test each alone.")
    table = _one_sided(table, each, sign, level)
    p_value, t = table["p_value"][0], table["statistic"][0]
    return OneSidedTest(
        title, test.statistic, 1, test.df_denom, p_value, notes, table, alternative, t
    )


def _independent(fit: Fit, rows: Array, stated: list[str]) -> tuple[Array, tuple[Note, ...]]:
    """As many constraints as the rank, and a note on any that add nothing."""
    for row, text in zip(rows, stated, strict=True):
        if not row[:-1].any() and (row[-1] or len(rows) == 1):
            raise BetahatError(f"`{text}` says nothing about the coefficients. Correct it.")
    reduced = wald.echelon(rows, wald.coefficient_lengths(fit))
    implied = ~reduced[:, :-1].any(axis=1)
    if (clash := implied & (reduced[:, -1] != 0)).any():
        raise BetahatError(
            f"`{stated[int(clash.argmax())]}` contradicts the constraints before it, so they "
            "cannot all hold. Remove or correct one."
        )
    if implied.all():
        raise BetahatError("The constraints say nothing about the coefficients. Correct them.")
    notes: tuple[Note, ...] = ()
    if implied.any():
        extra = wording.listing((stated[place] for place in np.flatnonzero(implied)), most=4)
        text = f"Not counted in the degrees of freedom, as the others imply it: {extra}."
        notes = (Note("implied_constraint", text),)
    return wald.recentred(fit, reduced[~implied]), notes


def _one_sided(table: pl.DataFrame, each: Combinations, sign: int, level: float) -> pl.DataFrame:
    """The table with a one-sided p-value and a single confidence bound."""
    bound = each.estimate - sign * special.stdtrit(each.df, level) * each.std_error
    low, high = (bound, [np.inf]) if sign > 0 else ([-np.inf], bound)
    p_value = special.stdtr(each.df, -sign * table["statistic"].to_numpy())
    return table.with_columns(
        p_value=pl.Series(p_value), conf_low=pl.Series(low), conf_high=pl.Series(high)
    )


def _from_text(fit: Fit, texts: list[str]) -> list[_Constraint]:
    reader = Expressions(fit)
    parts = [part for text in texts for part in _split(text, reader.names)]
    return [each for part in parts for each in _equations(reader, reader.parse(part))]


def _split(text: str, names: Names) -> Iterator[str]:
    """The constraints of a list separated by commas or semicolons."""
    start = place = depth = 0
    while place < len(text):
        if not text[place].isspace() and (name := names.find(text, place)):
            place = name[1]
            continue
        depth += (text[place] == "(") - (text[place] == ")")
        if text[place] in ",;" and not depth:
            yield text[start:place]
            start = place + 1
        place += 1
    yield text[start:]


def _equations(reader: Expressions, node: Node) -> Iterator[_Constraint]:
    marks = set(node.marks) if node.form == "chain" else set()
    if marks == {"&"}:
        for child in node.children:
            yield from _equations(reader, child)
        return
    if marks & {"<", "<=", ">", ">=", "!="}:
        raise node.span.error(
            "Write the constraint with =. For a one-sided test add "
            + option("alternative", "greater")
            + ' or "less".'
        )
    sides = list(node.children) if marks == {"=="} else [node]
    others = [side for side in sides if not _is_zero(side)]
    if len(sides) == 1 or len(others) < len(sides):
        for side in others or sides:
            yield from _set_to_zero(reader, side)
        return
    for left, right in pairwise(sides):
        form = difference(reader.linear(left), reader.linear(right))
        yield _Constraint(left.span.written, right.span.written, form)


def _is_zero(node: Node) -> bool:
    return node.form == "number" and not node.value.strip("0.")


def _set_to_zero(reader: Expressions, side: Node) -> Iterator[_Constraint]:
    """One constraint, or one for each coefficient of a whole term."""
    if side.form == "name" and (places := reader.names.places(side.value)):
        for place in places:
            yield _Constraint(reader.names.coefficients[place], "0", reader.single(place))
    else:
        yield _Constraint(side.span.written, "0", reader.linear(side))


def _from_matrix(fit: Fit, k: Any, m: Any) -> list[_Constraint]:
    names = fit.design.names
    try:
        k = np.atleast_2d(np.asarray(k, float))
        m = np.asarray(0 if m is None else m, float).ravel()
    except (TypeError, ValueError):
        raise BetahatError("K and m must be a matrix and a list of numbers.") from None
    if k.shape[1:] != (len(names),) or not len(k):
        raise BetahatError(
            f"K needs a row for each constraint and {wording.counted(len(names), 'column')}, for "
            f"{wording.listing(names)}. Its shape is {k.shape}."
        )
    if len(m) not in (1, len(k)):
        raise BetahatError(f"m needs a value for each row of K: {len(k)}, not {len(m)}.")
    forms = np.column_stack([k, np.broadcast_to(-m, len(k))])
    if not np.isfinite(forms).all():
        raise BetahatError("K and m must be finite. Replace their missing or infinite values.")
    return [_Constraint(_spelled(form[:-1], names), f"{0.0 - form[-1]:g}", form) for form in forms]


def _spelled(k: Array, names: Sequence[str]) -> str:
    """A row of K as an expression."""
    text = "".join(
        f" {'-' if k[j] < 0 else '+'} {'' if abs(k[j]) == 1 else f'{abs(k[j]):g}*'}{names[j]}"
        for j in np.flatnonzero(k).tolist()
    )
    return f"-{text[3:]}" if text.startswith(" -") else text[3:] or "0"
