"""The intercept in words."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from betahat.fit.fit import Fit
from betahat.formula import functions
from betahat.formula.functions import unwrapped
from betahat.formula.syntax import Node
from betahat.inference.marginal.axes import Predictors, in_words
from betahat.questions.explaining.averages import exposure_name
from betahat.questions.explaining.findings import without_noise
from betahat.questions.outcome import chance_of
from betahat.questions.phrasing import figures
from betahat.wording import amount, listing, percent

# Beyond this many, variables are not named one by one.
_MOST_NAMED = 5


def intercept_sentence(known: Predictors, level: float) -> str:
    """What the intercept is the average of, or why it should not be read that way."""
    fit = known.fit
    row = fit.reported.table(fit.design.names, level).row(0, named=True)
    values = [row[column] for column in ("estimate", "conf_low", "conf_high")]
    if fit.unrounded:
        origin = fit.unrounded.shift.rows(np.eye(1, len(fit.design.names) + 1))
        values = without_noise(fit, origin, np.array(values)).tolist()
    estimate, low, high = figures(values, values)
    interval = f" ({percent(level)} interval {low} to {high})" * (not math.isnan(values[1]))
    response = f"`{fit.design.response}`" if fit.design.response else "response"
    if fit.link.quantile:
        response = f"of {response}"
    response = f"{fit.link.average} {response}"
    response += " less the offset" * bool(fit.design.formula.offsets)
    start, verbs = f"The intercept, {estimate},", ("is", "would be")
    if fit.link.generalized:
        verbs = "stands for", "would stand for"
        response, estimate, interval = _through_link(fit, values, level)
    variables = fit.design.formula.variables
    if not variables:
        return f"The {response} is {estimate}{interval}."
    if any(_is_basis(node) for node in variables):
        return f"{start} only sets the height of the fitted curve, and has no meaning alone."
    meaning = f"the {response} where {_origin(fit, variables)}"
    if not fit.ranges:
        return (
            f"The intercept is {meaning}: {estimate}{interval}. A summary does not say whether "
            "the data come near that point."
        )
    if reason := _outside(known, variables):
        return (
            f"{start} {verbs[1]} {meaning}. That lies outside the data ({reason}), so it only "
            "anchors the fit and should not be read as a prediction."
        )
    return f"The intercept {verbs[0]} {meaning}: {estimate}{interval}."


def _through_link(fit: Fit, values: Sequence[float], level: float) -> tuple[str, str, str]:
    """What the intercept stands for in a generalised linear model, its value and its interval."""
    chance = chance_of(fit)
    mean, *ends = ((100 if chance else 1) * fit.link.mean(np.array(values))).tolist()
    values = [mean, *sorted(ends)]
    estimate, low, high = (text + "%" * bool(chance) for text in figures(values, values))
    interval = f" ({percent(level)} interval {low} to {high})" * math.isfinite(sum(ends))
    what = chance or f"average `{fit.design.response}`"
    if fit.design.formula.offsets:
        logged = fit.link.function == "log"
        what += f" per unit of {exposure_name(fit)}" if logged else " with an offset of 0"
    return what, estimate, interval


def _origin(fit: Fit, variables: Sequence[Node]) -> str:
    levels = fit.design.levels
    parts = [
        f"`{unwrapped(n).label}` is {levels[n.code].labels[0]}"
        for n in variables
        if n.code in levels
    ]
    centred = [node for node in variables if node.is_call("center", "scale")]
    parts += [f"`{functions.arguments(node)['x'].label}` is at its mean" for node in centred]
    plain = {node.value for node in variables if node.form == "name"}
    zeros = [
        node.label
        for node in variables
        if node.code not in levels
        and node not in centred
        and not (_is_power(node) and plain.issuperset(node.columns()))
    ]
    if len(parts) + len(zeros) > _MOST_NAMED:
        every = ["every numeric term is 0"] * bool(zeros or centred)
        return " and ".join(every + ["every factor is at its first level"] * bool(levels))
    if zeros:
        verb = {1: "is", 2: "are both"}.get(len(zeros), "are all")
        parts.append(f"{listing(zeros)} {verb} 0")
    return listing(parts, quote="")


def _outside(known: Predictors, variables: Sequence[Node]) -> str:
    """Why the point at which every term is zero is unlike the data, if it is."""
    fit, support = known.fit, known.fit.support
    for node in variables:
        logged = node.is_call("log", "log2", "log10")
        inner = functions.arguments(node)["x"] if logged else node
        extent = support.extents.get(inner.value) if inner.form == "name" else None
        if extent and not extent.low <= int(logged) <= extent.high:
            dated = known.kind(inner.value) == "date"
            ends = (in_words(end, "date") if dated else amount(end) for end in extent[:2])
            return f"`{inner.value}` runs from {' to '.join(ends)}"
    origin = fit.constrain(np.eye(1, len(fit.design.names)))
    leverage = float(np.square(origin.loadings).sum())
    # The support leaves aside a row of leverage 1, such as the only one at its level.
    far = leverage > support.leverage * (1 + 1e-8) and not math.isclose(leverage, 1)
    return "no row is near that combination" if far or not origin.estimable[0] else ""


def _is_basis(node: Node) -> bool:
    """Whether it is a spline or an orthogonal polynomial, whose columns have no common zero."""
    return bool(functions.basis_width(node)) and functions.learns(node)


def _is_power(node: Node) -> bool:
    bare = node.bare()
    return bare.marks == ("^",) and [child.form for child in bare.children] == ["name", "number"]
