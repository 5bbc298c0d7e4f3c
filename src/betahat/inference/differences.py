"""The terms of a fit that are differences in differences, or the steps of an event study."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from betahat.data.levels import spell
from betahat.fit.combination import Combinations
from betahat.fit.fit import Fit
from betahat.fit.support import two_values
from betahat.formula import functions
from betahat.formula.design import CodedTerm
from betahat.formula.syntax import Node
from betahat.inference import wald
from betahat.results import Test

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_OF_TIME = re.compile(
    r"(post|after|before|follow|baseline)\w*|pre|t|yr|"
    r"(time|date|period|phase|wave|round|year|quarter|month|week|day)s?"
)


class BinaryVariable(NamedTuple):
    """A variable with two values.

    Attributes:
        on: The condition of having the second, in words.
        step: How far its column moves from the first to the second.
    """

    on: str
    step: float


class DoubleDifference(NamedTuple):
    """The product of two such variables: how the change in one's groups differs by the other."""

    term: CodedTerm
    switches: tuple[BinaryVariable, BinaryVariable]
    estimate: Combinations


class EventStudy(NamedTuple):
    """A treated group's gap in each period, less its gap in the reference period.

    Attributes:
        time: The periods' variable.
        treated: Which rows are treated; None if the periods count from each unit's own event.
        periods: Their labels in order of time, with the `reference` among them.
        estimates: One for each period but the reference, in that order.
    """

    term: CodedTerm
    time: str
    treated: BinaryVariable | None
    periods: tuple[str, ...]
    reference: int
    estimates: Combinations

    def table(self, level: float) -> pl.DataFrame:
        """The estimates, by period."""
        others = self.periods[: self.reference] + self.periods[self.reference + 1 :]
        return self.estimates.table(others, level)

    def before(self) -> Test | None:
        """The test that the gap did not move before the reference period."""
        earlier = np.flatnonzero(self.estimates.estimable[: self.reference]).tolist()
        gaps = wald.subset_of(self.estimates, earlier)
        return wald.joint_test("Parallel trends", gaps) if earlier else None


def _switch(fit: Fit, node: Node) -> BinaryVariable | None:
    inner, levels = functions.unwrapped(node), fit.design.levels.get(node.code)
    if levels is not None:
        return (
            BinaryVariable(f"`{inner.label}` is {levels.labels[1]}", 1)
            if len(levels) == 2
            else None
        )
    if inner.form == "chain" and inner in functions.comparisons([inner]):
        return BinaryVariable(f"`{inner.label}` holds", 1)
    extent = fit.support.extents.get(inner.value) if inner.form == "name" else None
    if not (extent and two_values(extent, fit.n)):
        return None
    high = spell(extent.high, fit.design.kinds[inner.value])
    return BinaryVariable(f"`{inner.label}` is {high}", extent.high - extent.low)


def _highest(fit: Fit) -> Iterator[CodedTerm]:
    """The terms that are part of no other, and so mean the same wherever the others are held."""
    terms = fit.design.terms if fit.unrounded else ()
    return (t for t in terms if not any({*t.variables} < {*other.variables} for other in terms))


def _scaled(fit: Fit, columns: Iterable[int], by: float) -> Combinations:
    found = wald.subset_of(fit.reported, columns)
    return found._replace(estimate=found.estimate * by, loadings=found.loadings * by)


def _marks_time(fit: Fit, node: Node) -> bool:
    """Whether a variable is the fit's `time` or a date, or its name or its levels speak of time."""
    columns, levels = list(node.columns()), fit.design.levels.get(node.code)
    if any(name == fit.dependence.time or fit.design.kinds.get(name) == "date" for name in columns):
        return True
    words = _WORDS.findall(" ".join([*columns, *(levels.labels if levels else ())]))
    return any(_OF_TIME.fullmatch(word.lower()) for word in words)


def _before_and_after(fit: Fit, term: CodedTerm) -> bool:
    """Whether a product crosses a group with a time, and each one's own difference is allowed for.

    Two absorbed effects that take the place of both variables are a group's and a time's.
    """
    mains = {each.variables[0]: each for each in fit.design.terms if len(each.variables) == 1}
    own = [v in mains and fit.solution.kept[mains[v].columns].all() for v in term.variables]
    if fit.absorbed and len(fit.absorbed.effects) > 1 and not any(own):
        return True
    return bool(fit.absorbed or all(own)) and any(_marks_time(fit, v) for v in term.variables)


def double_differences(fit: Fit) -> Iterator[DoubleDifference]:
    """Each product of two two-valued variables, of which one tells before from after."""
    for term in _highest(fit):
        if term.widths == (1, 1) and _before_and_after(fit, term):
            first, second = (_switch(fit, node) for node in term.variables)
            if first and second and fit.reported.estimable[term.columns[0]]:
                estimate = _scaled(fit, term.columns, first.step * second.step)
                yield DoubleDifference(term, (first, second), estimate)


def event_studies(fit: Fit) -> Iterator[EventStudy]:
    """Beside absorbed effects: a factor of times with a `ref=`, alone or by a treated group."""
    for term in _highest(fit) if fit.absorbed else ():
        for node, skip, width in zip(term.variables, term.skips, term.widths, strict=True):
            if not (skip and functions.has_reference(node) and 1 < width == len(term.columns)):
                continue
            levels, others = fit.design.levels[node.code], [v for v in term.variables if v != node]
            treated = _switch(fit, others[0]) if len(others) == 1 else None
            # Alone, it must count from an event, with the reference just before that.
            relative = levels.kind == "number" and np.min(levels.values.to_numpy()) < 0
            absorbed = fit.absorbed and functions.unwrapped(node).label in fit.absorbed.inputs
            if (treated and (absorbed or levels.kind != "text")) or (relative and not others):
                order = levels.values.arg_sort().to_numpy().astype(np.intp)
                columns = term.columns.start + order[order > 0] - 1
                estimates = _scaled(fit, columns, treated.step if treated else 1)
                periods = tuple(levels.labels[place] for place in order)
                time, reference = functions.unwrapped(node).label, int(order.argmin())
                if estimates.estimable.any():
                    yield EventStudy(term, time, treated, periods, reference, estimates)
