"""Whether two separately fitted groups share their coefficients (Chow 1960)."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import ClassVar

import numpy as np
from scipy import special
from scipy.linalg import block_diag

from betahat.arrays import Array
from betahat.covariance.covariance import Covariance
from betahat.errors import BetahatError
from betahat.fit.combination import Combinations
from betahat.fit.fit import Fit, check_fit
from betahat.formula.categorical import learned_alike
from betahat.formula.syntax import UNNAMED, Node
from betahat.inference import wald
from betahat.inference.names import Names
from betahat.notes import Note, option
from betahat.results import Test
from betahat.wording import listing, number

_UNEQUAL = 0.01
_LEARNING = ("poly(", "scale(", "center(", "ns(", "bs(")
_RAW = re.compile(r"\braw ?= ?[T1]")


def compare_groups(
    fit_a: Fit, fit_b: Fit, *, terms: str | Sequence[str] | None = None, level: float = 0.95
) -> Test:
    """Test that two independent groups have the same coefficients.

    With d = β̂ₐ − β̂ᵦ over q coefficients, F = dᵀ(Vₐ + Vᵦ)⁻¹d/q. Classical least-squares fits pool
    their σ̂², which gives the F test of the group interactions in one model of both. Any other
    fits keep their own covariances. The denominator's degrees of freedom add or, where they are
    Satterthwaite's, combine as in Welch's test.

    Args:
        fit_a: One group's fit, from data or from a printout.
        fit_b: The same model for the other group.
        terms: The coefficients or whole terms to compare; by default all.
        level: The confidence level of the table, which estimates each difference.
    """
    check_fit(fit_a, "compare_groups")
    check_fit(fit_b, "compare_groups")
    names = fit_a.design.names
    places = (
        list(range(len(names)))[fit_a.listed]
        if terms is None
        else Names(fit_a.design).select(terms)
    )
    if terms is None and fit_a.aliased == fit_b.aliased:
        places = [place for place in places if names[place] not in fit_a.aliased]
    notes = _check_same_model(fit_a, fit_b, places)
    covariance, how = _joint_covariance(fit_a, fit_b)
    matching = _matching(fit_a, fit_b, places, every=terms is None)

    def differences(k: Array) -> Combinations:
        a, b = fit_a.constrain(k), fit_b.constrain(k @ matching)
        for fit, part in ((fit_a, a), (fit_b, b)):
            if not part.estimable.all():
                lost = compress(fit.design.names, ~fit.solution.kept)
                raise BetahatError(
                    "One group cannot estimate all of these: it has no finite estimate for "
                    f"{listing(lost, most=5)}. Remove that from both formulas, or choose other "
                    + option("terms")
                    + "."
                )
        loadings = np.hstack([a.loadings, -b.loadings])
        return Combinations(a.estimate - b.estimate, loadings, a.estimable, covariance)

    rows = wald.unit_rows(fit_a, places)
    tested = [names[place] for place in places]
    table = differences(rows[:, :-1]).table(tested, level)
    joint = differences(wald.recentred(fit_a, rows)[:, :-1])
    if covariance.classical:
        notes += _unequal_variances(fit_a, fit_b)
    title = (
        f"Hypothesis: the two groups share {listing(tested, quote='', most=6)}\n"
        f"Estimates are the first group's minus the second's, with {how}"
    )
    return wald.joint_test(title, joint, notes=tuple(notes), estimates=table)


def _matching(a: Fit, b: Fit, places: list[int], every: bool) -> Array:
    """The matrix that moves the tested coefficients from their places in `a` to those in `b`."""
    ours, theirs = Names(a.design), Names(b.design)
    matching = np.zeros((len(a.design.names), len(b.design.names)))
    absent = [name for name in b.design.names[b.listed] if every and ours.places(name) is None]
    for place in places:
        if (found := theirs.places(a.design.names[place])) and len(found) == 1:
            matching[place, found[0]] = 1
        else:
            absent.append(a.design.names[place])
    if absent:
        raise BetahatError(
            f"Only one of the fits has {listing(absent, most=6)}. Fit the same model to both "
            "groups, or name the shared coefficients in " + option("terms") + "."
        )
    return matching


def _check_same_model(a: Fit, b: Fit, places: list[int]) -> list[Note]:
    """Refuse coefficients that share a name and not a meaning. Note lesser differences."""
    other_family = a.likelihood and b.likelihood and a.likelihood.family != b.likelihood.family
    if other_family or a.link.of_left_side != b.link.of_left_side:
        raise BetahatError(
            f"One fit is by {a.method} and the other by {b.method}, so their coefficients do not "
            "compare. Fit the same kind of model to both groups."
        )
    formulas = a.design.formula, b.design.formula
    if {*formulas[0].absorbed} != {*formulas[1].absorbed}:
        raise BetahatError("The fits absorb different effects. Fit the same model to both groups.")
    named = [formula.response for formula in formulas]
    responses = [node for node in named if node and node != UNNAMED]
    if len({r.value if r.form == "call" else r.form for r in responses}) > 1:
        raise BetahatError(
            f"The responses are on different scales: {listing(r.label for r in responses)}. "
            "Transform both alike."
        )
    if set(formulas[0].offsets) != set(formulas[1].offsets) and a.unrounded and b.unrounded:
        raise BetahatError("The fits have different offsets. Give both the same.")
    shared = [v for v in formulas[0].variables if v in formulas[1].variables]
    for variable in (v for v in shared if _coded_differently(v, a, b)):
        holders = [set(term) for term in formulas[0].terms if variable in term]
        # A lower term is measured where the variable is zero, so it changes meaning too.
        affected = {*a.design.anchor}.union(
            *(t.columns for t in a.design.terms if any(set(t.variables) <= h for h in holders))
        )
        if affected.intersection(places):
            raise BetahatError(
                f"`{variable.label}` has its own reference level, centre or knots in each group, "
                "so its coefficients do not compare. Fix them (ref=, raw=TRUE, knots= with "
                "Boundary.knots=), or fit one model with an interaction and use `compare`."
            )
    notes = []
    if len(set(responses)) > 1:
        text = f"The responses have different names: {listing(r.label for r in responses)}."
        notes.append(Note("different_responses", text))
    if len(a.design.names) != len(b.design.names):
        text = "The fits have different columns, so each adjusts for something else."
        notes.append(Note("different_columns", text))
    return notes


def _coded_differently(variable: Node, a: Fit, b: Fit) -> bool:
    ours, theirs = (fit.design.levels.get(variable.code) for fit in (a, b))
    if not (a.unrounded and b.unrounded):  # a printout shows neither reference levels nor knots
        if variable.label.startswith(_LEARNING) and not _RAW.search(variable.label):
            return True
    elif ours and theirs:
        return ours.labels[0] != theirs.labels[0]
    return any(
        not learned_alike(a.design.learned.get(n.code), b.design.learned.get(n.code))
        for n in variable.walk()
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _Welch(Covariance):
    """Two independent covariances whose degrees of freedom vary, combined as in Welch's test.

    Attributes:
        split: How many of the loadings are the first's.
    """

    df_varies: ClassVar[bool] = True

    parts: tuple[Covariance, Covariance]
    split: int

    def df_each(self, loadings: Array) -> Array:
        pairs = list(zip(self.parts, np.hsplit(loadings, [self.split]), strict=True))
        variances = np.array([part.std_error(each) ** 2 for part, each in pairs])
        dfs = np.array([np.broadcast_to(part.df_each(each), len(each)) for part, each in pairs])
        with np.errstate(invalid="ignore"):
            return np.asarray(variances.sum(axis=0) ** 2 / (variances**2 / dfs).sum(axis=0))

    def wald(self, directions: Array, gaps: Array) -> tuple[float, float]:
        """Hotelling's T², on the least degrees of freedom along the hypothesis's principal axes."""
        if math.isnan(statistic := super().wald(directions, gaps)[0]):
            return statistic, self.df
        eta = float(self.df_each(np.linalg.eigh(self.matrix(directions))[1].T @ directions).min())
        df = eta - len(gaps) + 1
        return (statistic * df / eta, df) if df > 0 else (math.nan, self.df)


def _joint_covariance(a: Fit, b: Fit) -> tuple[Covariance, str]:
    """The covariance of both fits' effects, one after the other, and how it was found."""
    first, second = a.covariance, b.covariance
    df = first.df + second.df
    ours, theirs = a.least_squares, b.least_squares
    pooled = first.classical and second.classical
    if pooled and ours and theirs and not (ours.whitened or theirs.whitened):
        if math.isnan(ours.rss + theirs.rss):
            raise BetahatError("Pooling two groups needs each `sigma`. Give it to from_summary.")
        sigma = math.sqrt((ours.rss + theirs.rss) / df) if df else math.nan
        return Covariance("classical", "classical", df, sigma), "a pooled error variance"
    root = block_diag(first.spread(np.eye(a.rank)), second.spread(np.eye(b.rank)))
    undefined = block_diag(_undefined(a), _undefined(b))
    joint = Covariance(first.name, first.description, df, 1.0, root, undefined)
    if first.df_varies or second.df_varies:
        joint = _Welch(**vars(joint), parts=(first, second), split=a.rank)
    return joint, "each fit's own covariance"


def _undefined(fit: Fit) -> Array:
    undefined = fit.covariance.undefined
    return np.empty((fit.rank, 0)) if undefined is None else undefined


def _unequal_variances(a: Fit, b: Fit) -> list[Note]:
    ours, theirs = a.covariance.scale, b.covariance.scale
    if not (ours > 0 and theirs > 0):
        return []
    below = special.fdtr(a.df_resid, b.df_resid, (ours / theirs) ** 2)
    if 2 * min(below, 1 - below) >= _UNEQUAL:
        return []
    text = (
        "The test assumes one error variance, but the residual standard deviations are "
        f"{number(ours)} and {number(theirs)}."
    )
    return [
        Note("unequal_variances", text, "Fits with " + option("cov", "HC3") + " do not assume it.")
    ]
