"""Instrumental variables, by two-stage least squares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from betahat.arrays import Array
from betahat.data.opening import Data, as_source
from betahat.data.source import Source, as_names
from betahat.errors import BetahatError, check_fraction, suggestion
from betahat.formula.design import Design
from betahat.formula.syntax import column_node
from betahat.formula.terms import Formula, Term, term_name
from betahat.linalg.factor import Factor, refactor
from betahat.linalg.solution import Solution
from betahat.model.covariances.clustered import few_clusters
from betahat.model.covariances.sandwich import Errors
from betahat.model.fit import Fit, Recipe
from betahat.model.instrumental import diagnostics as iv_diagnostics
from betahat.model.instrumental.diagnostics import Intervals
from betahat.model.instrumental.stages import Joint, Stages, triangulate
from betahat.model.lm import constant_direction, least_squares, with_caveats
from betahat.model.notes import with_warnings
from betahat.model.prepare import expand_on, prepare
from betahat.model.saved import Saved, require
from betahat.model.storage import fit_fields
from betahat.results import Test
from betahat.wording import counted, listing, number, p_clause, percent

# Staiger and Stock's (1997) rule for the first-stage F.
WEAK = 10.0
# A column of X̂ that keeps less than this share of the length it had in X is rounding error.
_UNIDENTIFIED = 1e-9
_MAIN_TESTS = ("weak_instruments", "wu_hausman", "sargan")


@dataclass(frozen=True, eq=False, repr=False)
class IVFit(Fit):
    """A fit by two-stage least squares. The residuals are e = y − Xβ̂, and there is no likelihood.

    `solution` is that of [X̂, X̂β̂ + e], which has the right coefficients and the right `rss`.

    Attributes:
        endogenous, instruments: The terms' names.
        diagnostics: `Test`s under "weak_instruments", "wu_hausman" and "sargan". With several
            endogenous columns the first is the weakest of the "weak_instruments[name]".
        tss: The response's sum of squares about its mean, or about zero without a constant.
        stages: The factor of all the variables; None for a fit that was loaded.
    """

    model: ClassVar[str] = "iv"

    endogenous: tuple[str, ...] = ()
    instruments: tuple[str, ...] = ()
    diagnostics: dict[str, Test] = field(default_factory=dict)
    tss: float = math.nan
    stages: Stages | None = None
    saved_intervals: Intervals | None = None

    @property
    def r2(self) -> float:
        """1 − RSS/TSS. It may be negative, since the RSS is not what was minimised."""
        return math.nan if self.constant_response else 1 - self.rss / self.tss

    @property
    def loglik(self) -> float:
        """NaN, as are `aic` and `bic`: the estimator assumes no distribution."""
        return math.nan

    @cached_property
    def anderson_rubin(self) -> Intervals | None:
        """The endogenous coefficient's confidence set that holds however weak the instruments are.

        It is a tuple of (low, high) at the fit's `level`, and may be unbounded or empty. It is None
        with several endogenous columns, or with too few clusters to test the instruments.
        """
        if self.stages is None:
            return self.saved_intervals
        name, *others = self.stages.endogenous
        if others or not self.df_resid:
            return None
        return iv_diagnostics.anderson_rubin(self.stages, self.coef[name], self.level)

    def details(self) -> Iterator[str]:
        yield (
            f"Endogenous: {listing(self.endogenous, quote='')}. "
            f"Instruments: {listing(self.instruments, quote='')}"
        )
        several = len(self.diagnostics) > len(_MAIN_TESTS)
        for name, test in self.diagnostics.items():
            if test.statistic >= 0 and not (several and name == "weak_instruments"):
                yield f"{test.title}: {test.summary}"

    def to_saved(self) -> dict[str, Any]:
        tests = {
            name: {part: getattr(test, part) for part in ("title", *_TEST_NUMBERS, "notes")}
            for name, test in self.diagnostics.items()
        }
        return super().to_saved() | self._own_values() | {"diagnostics": tests, "tss": self.tss}

    def _own_values(self) -> dict[str, Any]:
        names = ("endogenous", "instruments", "diagnostics", "anderson_rubin")
        return {name: getattr(self, name) for name in names}

    def _values(self) -> dict[str, Any]:
        return super()._values() | self._own_values()


_TEST_NUMBERS = ("statistic", "df", "df_denom", "p_value")


def from_saved(saved: Saved) -> IVFit:
    def test(part: Saved) -> Test:
        statistic, df, df_denom, p_value = (part.number(n, finite=False) for n in _TEST_NUMBERS)
        return Test(part.get("title", str), statistic, df, df_denom, p_value, part.texts("notes"))

    tests, intervals = saved.part("diagnostics"), None
    require(set(_MAIN_TESTS) <= set(tests.names()), "diagnostics")
    if "anderson_rubin" in saved:
        ends = saved.array("anderson_rubin", None, 2, finite=False).tolist()
        intervals = tuple((low, high) for low, high in ends)
    fit = IVFit(
        **fit_fields(saved),
        endogenous=saved.texts("endogenous"),
        instruments=saved.texts("instruments"),
        diagnostics={name: test(tests.part(name)) for name in tests.names()},
        tss=saved.number("tss"),
        saved_intervals=intervals,
    )
    require(fit.tss > 0 or fit.constant_response, "tss")
    return fit


def iv(
    formula: str | Formula,
    data: Data,
    *,
    endogenous: str | Sequence[str],
    instruments: str | Sequence[str],
    weights: str | None = None,
    subset: str | None = None,
    cov: str | None = None,
    cluster: str | list[str] | None = None,
    lags: int | None = None,
    time: str | None = None,
    level: float = 0.95,
) -> IVFit:
    """Fit a linear model some of whose terms are correlated with its errors, as AER's `ivreg`.

    With Z the instruments and the other terms, and X̂ the projection of X on Z, β̂ = (X̂ᵀX̂)⁻¹X̂ᵀy.

    Args:
        formula: The model itself, such as "log(packs) ~ log(price) + log(income)".
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        endogenous: The terms of the formula that need instruments, interactions included.
        instruments: Terms outside the formula that move those, and reach y in no other way.
        weights: A column or an expression. Weights are inverse variances.
        subset: A condition such as "age >= 18".
        cov: The covariance, as in `lm`. The first-stage and Wu–Hausman tests use it too.
        cluster: One or two columns within whose groups the errors may be correlated.
        lags: For "HAC", how many lags.
        time: For "HAC", the column that orders the rows.
        level: The confidence level of the table's intervals and of the Anderson–Rubin set.
    """
    options: dict[str, Any] = {"endogenous": as_names(endogenous), "weights": weights}
    options |= {"instruments": as_names(instruments), "subset": subset, "cov": cov}
    recipe = Recipe(iv, options | {"cluster": cluster, "lags": lags, "time": time, "level": level})
    errors, level = Errors.of(cov, cluster, lags, time), check_fraction("level", level)
    source = as_source(data)
    errors.check_source(source)
    inner = _terms("endogenous", endogenous, source)
    outer = _terms("instruments", instruments, source)
    if not isinstance(formula, Formula):
        aside = [name for term in outer for name in _columns(term)]
        aside += filter(source.find, [*errors.clusters, *as_names(weights)])
        formula = expand_on(formula, source, aside)
    exogenous, inner, outer = _sorted_terms(formula, inner, outer)
    every = formula._replace(terms=(*formula.terms, *outer))
    rows = prepare(
        every, source, weights=weights, subset=subset, groups=errors.clusters, extra=errors.extra
    )
    x = _design(formula, rows.design)
    z = _design(formula._replace(terms=tuple(sorted(exogenous + outer, key=len))), rows.design)
    joint = Joint(rows, x, z)
    whole, census = least_squares(joint.whole())
    ordinary = refactor(whole.factor.r[:, joint.of_x], joint.rows.shift)
    stages = Stages(joint, whole.factor, census.used, errors, ordinary.independent[:-1])
    _check_count(stages)
    solution, residual = _second_stage(stages, ordinary)
    covariance, notes = stages.second_covariance(solution)
    constant, tss = _constant_and_tss(stages, solution)
    fit = IVFit(
        x,
        solution,
        covariance,
        census.used,
        constant,
        "two-stage least squares",
        rows.framing.weights,
        census.log_weights,
        level,
        rows=joint.rows,
        recipe=recipe,
        subset=subset,
        endogenous=tuple(map(term_name, inner)),
        instruments=tuple(map(term_name, outer)),
        diagnostics=iv_diagnostics.diagnose(stages, residual),
        tss=tss,
        stages=stages,
    )
    fit = with_caveats(fit, [*census.notes(), *notes, *_notes(fit, stages)])
    return with_warnings(fit, [*_weakness(fit, stages), *_overlooked(exogenous + outer, inner)])


def _terms(option: str, given: str | Sequence[str], source: Source) -> list[Term]:
    """The terms that an option lists. A column's bare name needs no backticks."""
    terms: list[Term] = []
    for text in as_names(given):
        if source.find(text) is not None:
            terms.append((column_node(text),))
            continue
        formula = expand_on(text if "~" in text else f"~ {text}", source)
        if formula.response or formula.offsets or not formula.intercept or text.strip() == ".":
            raise BetahatError(f"`{option}` takes terms such as z or log(z), and not `{text}`.")
        terms += formula.terms
    if not terms:
        raise BetahatError(f"`{option}` needs at least one term. Without any, use `lm`.")
    return list({frozenset(term): term for term in terms}.values())


def _columns(term: Term) -> set[str]:
    return {name for variable in term for name in variable.columns()}


def _made_from(term: Term, others: Sequence[Term]) -> bool:
    """Whether a term uses all the columns of one of the others."""
    return any(_columns(other) <= _columns(term) for other in others)


def _sorted_terms(
    formula: Formula, endogenous: list[Term], instruments: list[Term]
) -> tuple[list[Term], list[Term], list[Term]]:
    """The exogenous terms, the endogenous ones, and the instruments that the formula lacks."""
    in_formula = {frozenset(term): term for term in formula.terms}
    inner = set(map(frozenset, endogenous))
    responses = [(formula.response,)] if formula.response else []
    for term in endogenous:
        if frozenset(term) not in in_formula:
            raise BetahatError(
                f"The endogenous `{term_name(term)}` is not a term of the formula. "
                + suggestion(term_name(term), map(term_name, formula.terms))
            )
    for term in instruments:
        if frozenset(term) in inner or _made_from(term, responses):
            role = "endogenous" if frozenset(term) in inner else "made from the response"
            raise BetahatError(
                f"`{term_name(term)}` is {role}, so it cannot be an instrument. Remove it."
            )
    if not (outer := [term for term in instruments if frozenset(term) not in in_formula]):
        raise BetahatError(
            f"There are too few instruments: the formula already has "
            f"{listing(map(term_name, instruments))}. An instrument must be left out of it."
        )
    exogenous = [term for key, term in in_formula.items() if key not in inner]
    return exogenous, [term for key, term in in_formula.items() if key in inner], outer


def _design(formula: Formula, whole: Design) -> Design:
    codes = {variable.code for variable in formula.variables}
    levels = {code: levels for code, levels in whole.levels.items() if code in codes}
    return Design(formula, whole.kinds, whole.learned, levels)


def _second_stage(stages: Stages, ordinary: Factor) -> tuple[Solution, Array]:
    """The regression of y on X̂, and the coordinates of y − Xβ̂. `ordinary` factors [X y]."""
    x, y, shift = stages.x, stages.factor.r[:, -1], stages.joint.rows.shift
    z = slice(stages.joint.instruments)  # these coordinates hold the projections on Z
    _, r = triangulate(x[z], stages.kept, y[z])
    if (r.diagonal() <= _UNIDENTIFIED * ordinary.r.diagonal())[:-1][stages.kept].any():
        names = list(stages.endogenous)
        raise BetahatError(
            "The model is not identified: given the other terms, the instruments do not predict "
            f"{listing(names)} {'separately' if len(names) > 1 else 'at all'}. Use others."
        )
    r[-1, -1] = 0
    residual = y - x @ Solution.of(Factor.of(r), shift).theta[:-1]
    residual *= ordinary.independent[-1]
    r[-1, -1] = np.linalg.norm(residual)
    return Solution.of(Factor.of(r), shift), residual


def _check_count(stages: Stages) -> None:
    if not (names := list(stages.endogenous)):
        raise BetahatError(
            "Every endogenous column follows exactly from the other terms, so there is no effect "
            "of its own to estimate. Remove the terms that repeat it."
        )
    if (short := int(stages.kept.sum()) - stages.z_rank) > 0:
        idle = _idle(stages)
        cause = f", as {listing(idle)} adds nothing to the other columns" if idle else ""
        raise BetahatError(
            f"There are too few instruments: {counted(len(names), 'endogenous column')} "
            f"({listing(names)}) and only {len(names) - short} to instrument with{cause}. "
            "Give at least one for each."
        )


def _idle(stages: Stages) -> list[str]:
    """The excluded instruments that follow from earlier columns."""
    joint = stages.joint
    excluded = range(joint.exogenous, joint.instruments)
    return [joint.names[place] for place in excluded if not stages.factor.r[place, place]]


def _constant_and_tss(stages: Stages, solution: Solution) -> tuple[Array | None, float]:
    """The constant's direction in the basis, and y's sum of squares beside it."""
    y, constant = stages.factor.r[:, -1], constant_direction(stages.joint.rows, solution)
    if constant is not None:
        ones = stages.x @ (solution.basis @ constant)[:-1]
        y = y - ones * (ones @ y) / (ones @ ones)
    return constant, float(y @ y)


def _weakness(fit: IVFit, stages: Stages) -> Iterator[str]:
    names = list(stages.endogenous)
    statistic = fit.diagnostics["weak_instruments"].statistic
    measure = "first-stage F"
    if len(names) > 1 and not (joint := iv_diagnostics.cragg_donald(stages)) >= statistic:
        statistic, measure = joint, "Cragg–Donald F"
    if not statistic < WEAK:
        return
    warning = (
        f"The instruments are weak: the {measure} is {number(statistic, 3)}, below {WEAK:g}. "
        "The estimates lean toward those of least squares, and the intervals may be far too narrow."
    )
    if (intervals := fit.anderson_rubin) is not None:
        warning += (
            f" Rely on the {percent(fit.level)} Anderson–Rubin set for `{names[0]}`, which is "
            f"{_spelled(intervals)}."
        )
    yield warning


def _spelled(intervals: Intervals) -> str:
    def piece(low: float, high: float) -> str:
        if low == -math.inf:
            return "every value" if high == math.inf else f"below {number(high)}"
        return f"above {number(low)}" if high == math.inf else f"{number(low)} to {number(high)}"

    if not intervals:
        return "empty: no value agrees with all the instruments, so some may not be valid"
    text = " or ".join(piece(*interval) for interval in intervals)
    return text if np.isfinite(intervals).all() else f"{text}: the data do not bound the effect"


def _overlooked(exogenous: list[Term], endogenous: list[Term]) -> Iterator[str]:
    """A function of an endogenous term is seldom exogenous."""
    if made := [term_name(term) for term in exogenous if _made_from(term, endogenous)]:
        yield (
            f"Made from an endogenous term, yet taken as exogenous: {listing(made)}. Unless that "
            "is meant, move each to `endogenous` with an instrument of its own, or remove it."
        )


def _notes(fit: IVFit, stages: Stages) -> Iterator[str]:
    if idle := _idle(stages):
        yield f"Not used as instruments, since they follow from other columns: {listing(idle)}."
    if math.isnan(fit.diagnostics["weak_instruments"].statistic):
        yield "The instruments' strength cannot be tested: there are too few rows or clusters."
    if stages.errors.kind == "CR1":
        yield from few_clusters(fit.covariance.df)
    if (sargan := fit.diagnostics["sargan"]).p_value < 1 - fit.level:
        yield " ".join(
            [
                f"The instruments disagree (Sargan {p_clause(sargan.p_value)}): some may reach "
                "the response by another path, or the effect may differ between rows.",
                *sargan.notes,
            ]
        )
