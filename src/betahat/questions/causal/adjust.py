"""An exposure's effect before and after adjustment, and the part that each covariate plays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from betahat.covariance.clustered import few_clusters, twin_clusters
from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.sandwich import estimate_covariance
from betahat.covariance.scores import Scores, least_squares_scores
from betahat.covariance.spec import CovarianceSpec
from betahat.covariance.stacked import CORRECTED
from betahat.data.changes import in_one_call
from betahat.data.opening import Data, as_source
from betahat.data.source import as_names
from betahat.design.least_squares import least_squares
from betahat.design.prepare import (
    expand_on,
    prepare,
    reading_notes,
)
from betahat.design.rows import Rows
from betahat.design.weights import weight_type_of
from betahat.display import Section
from betahat.errors import (
    BetahatError,
    check_choice,
    check_fraction,
    warn,
    without_warnings,
)
from betahat.estimators.glm.auxiliary import family_model
from betahat.fit.combination import Combinations
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.formula.terms import Formula, Term
from betahat.inference.marginal.quantities import with_ratios
from betahat.linalg.solution import Solution
from betahat.notes import Note, option
from betahat.questions.causal.exposure import (
    described,
    exposure_columns,
    exposure_contrasts,
    with_exposure,
)
from betahat.questions.causal.joint_estimates import JointEstimates
from betahat.questions.causal.modifiers import modifier_p_values
from betahat.questions.causal.ratios import outcome_name, sentence
from betahat.questions.causal.reformulate import with_terms
from betahat.questions.causal.roles import comparisons, covariate_roles, covariate_steps
from betahat.questions.causal.standardised import (
    ScoringStep,
    Settings,
    Standardised,
    standardise,
    stratum_effects,
)
from betahat.questions.causal.strata import (
    blank_strata,
    check_strata,
    linear_effects,
    with_strata,
    within_strata,
)
from betahat.questions.causal.submodels import (
    ColumnRegression,
    StackedEffects,
    StackedErrors,
)
from betahat.results import Test, Titled
from betahat.wording import counted, listing, percent

_MOST_CONTRASTS = 100
_MOST_COVARIATES = 50
_TERMS, _MIX = ["crude", "adjusted", "change"], [[1, 0], [0, 1], [-1, 1]]
_MEDIATOR = Note(
    "mediator",
    "The data alone cannot tell a confounder from a mediator. If the exposure affects a covariate, "
    "adjusting for it removes part of the effect.",
    "Leave such a covariate out.",
)
_NO_ERROR = Note(
    "undefined_error",
    "A standard error is missing: the estimate rests on a single row or cluster, whose own error "
    "cannot be measured.",
    "Merge the exposure's rare levels, or give more rows.",
)


@dataclass(frozen=True, eq=False, repr=False)
class Adjustment(Titled):
    """The crude and adjusted effects of an exposure, and the change between them.

    Attributes:
        test: The test that adjustment changes nothing, over all the exposure's contrasts.
        covariates: A row for each covariate. `change_alone` is how it moves the crude estimate and
            `change_last` how it moves the one adjusted for all the others; `se_ratio` is the
            adjusted standard error over that without it; `modifier_p_value` tests its interaction
            with the exposure; `role` sums these up.
        strata: The adjusted estimate within each stratum.
        homogeneity: The test that the strata share one effect.
        finding: Under a family, the adjusted effect of a single contrast in words.
    """

    exposure: str
    n: int
    level: float
    test: Test
    covariates: pl.DataFrame
    strata: pl.DataFrame | None
    homogeneity: Test | None
    finding: str | None

    def sections(self) -> Iterator[Section]:
        yield from super().sections()
        yield from filter(None, [self.finding])
        if "contrast" in self.table and self.test.statistic >= 0:
            yield f"{self.test.title}: {self.test.summary}"
        if self.strata is not None and self.homogeneity is not None:
            yield "The adjusted effect within each stratum"
            yield self.strata
            if self.homogeneity.statistic >= 0:
                yield f"{self.homogeneity.title}: {self.homogeneity.summary}"
        if self.covariates.height:
            yield "How each covariate changes the estimate, added alone or after all the others"
            yield self.covariates


@in_one_call
def adjust(
    formula: str,
    data: Data,
    *,
    exposure: str,
    strata: str | None = None,
    family: str | None = None,
    link: str | None = None,
    weights: str | None = None,
    weight_type: str = "precision",
    cov: str | None = None,
    cluster: str | None = None,
    subset: str | None = None,
    level: float = 0.95,
) -> Adjustment:
    """Compare an exposure's effect with and without the other terms, on the same rows.

    The two estimates are correlated, so their errors come from both fits' equations stacked,
    which gives a valid test of the change.

    Args:
        formula: The adjusted model, such as "fev ~ smoke + age + height".
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        exposure: A column or a term, numeric or categorical. It is added if the formula lacks it.
            Under an interaction, its effect is averaged over the rows.
        strata: A column within each of whose levels the adjusted model is also fitted. The
            overall estimate adjusts for it too.
        family: As in `glm`. Effects are then differences in the mean response over the rows,
            such as risk differences, with the ratios of those means beside them.
        link: The family's link, if not its default.
        weights: A column or an expression.
        weight_type: "precision", "frequency" or "sampling", as in `lm`.
        cov: By default HC2 with Satterthwaite's degrees of freedom, or with `cluster` the errors
            of `lm`. "HC0" gives the plain sandwich; "HC1" to "HC3", "CR1" and "CR2" are as in `lm`.
        cluster: A column within whose groups the errors may be correlated.
        subset: A condition on the rows.
        level: The confidence level.
    """
    level, source, clusters = check_fraction("level", level), as_source(data), as_names(cluster)
    if len(clusters) > 1 or len(as_names(strata)) > 1:
        raise BetahatError(
            option("cluster") + " and " + option("strata") + " each take one column."
        )
    cluster, strata = next(iter(clusters), None), next(iter(as_names(strata)), None)
    if cov is not None:
        cov = check_choice("cov", cov, ("HC0", "HC1", "HC2", "HC3", "CR1", "CR2"))
    spec = CovarianceSpec.of("CR1" if cluster and cov == "HC0" else cov, cluster)
    weighting = weight_type_of(weight_type, weights)
    kind = CORRECTED if cov in (None, "CR2") else str(cov)
    aside = [name for name in (cluster, weights) if isinstance(name, str) and source.find(name)]
    given, variables = with_exposure(expand_on(formula, source, aside), exposure, source)
    groups = list(dict.fromkeys(filter(None, (cluster, strata))))
    glm = family_model(family, link)
    options: dict[str, Any] = {"weights": weights, "subset": subset, "groups": groups}
    options |= {"weight_type": weighting, "distribution": glm and glm.distribution}

    def rows_of(model: Formula) -> Rows:
        rows = prepare(model, source, **options)
        return with_terms(rows, model.terms, intercept=bool(rows.design.anchor))

    model, separately = given, rows_of(given)
    if strata:
        check_strata(separately, variables, strata)
        model = with_strata(given, strata, separately.groups[strata].kind, source)
    if len(model.terms) == len(variables):
        raise BetahatError(f"There is nothing to adjust for. Add covariates beside `{exposure}`.")
    rows = separately if model is given else rows_of(model)
    if glm:
        glm.check(rows)
    solution, row_counts = least_squares(rows)
    names = [rows.design.names[place] for place in exposure_columns(rows.design, variables)]
    _check(rows, solution, row_counts.used, exposure, len(names), cluster)
    notes, warnings = reading_notes(rows)
    notes += row_counts.notes()
    own = [term for term in model.terms if set(term) <= set(variables)]
    covariates = [term for term in model.terms if not set(term) & set(variables)]
    warnings += _aliased(rows.design, solution, given)
    if len(own) + len(covariates) < len(model.terms):
        text = f"The effect of `{exposure}` varies with other terms: this is its average."
        notes.append(Note("averaged_effect", text))
    if len(covariates) > _MOST_COVARIATES:
        text = f"Roles are worked out for at most {_MOST_COVARIATES} covariates."
        notes.append(Note("no_roles", text))
        covariates = []

    subsets, fits = comparisons(rows.design, own, covariates), list[Standardised]()
    if glm:
        settings = Settings.of(rows, variables, len(names))
        names = [exposure] if settings.column else names
        fits, on_fits = standardise(glm, settings, subsets)
        effects, notes = [fit.effect() for fit in fits], notes + on_fits
    else:
        contrasts = exposure_contrasts(rows, variables)[0]
        effects = [ColumnRegression.of(solution, columns).effect(contrasts) for columns in subsets]
    main = StackedEffects(effects[:2])
    if (lost := np.isnan(main.estimates[1])).any():
        raise BetahatError(
            f"The effect of `{names[lost.argmax()]}` cannot be estimated: it never varies once "
            "the other terms are fixed. Remove those that determine it."
        )
    degrees = DegreesOfFreedom(row_counts.used, solution.rank, counts_rank=cov != "HC0")
    errors = StackedErrors(kind, cluster, degrees)
    both, in_words = main.jointly(rows, errors), cov or "HC2 with Satterthwaite df"
    if cluster:
        warnings += twin_clusters(cluster, rows.groups[cluster])
        name = "CR2" if kind == CORRECTED else "CR1"
        if not glm:
            both, name = _as_in_lm(both, spec, rows, solution, degrees, own, variables)
        in_words = f"clustered by {cluster} ({cov or name})"
        notes += few_clusters(both.covariance.df) if kind != CORRECTED else ()
    warnings += [_NO_ERROR] if np.isnan(both.covariance.own_df).any() else []
    table, finding = both.table(_TERMS, _MIX, names, level), None
    effect, direction = described(rows, exposure, variables)
    if glm:
        logs = StackedEffects([fit.effect(ratios=True) for fit in fits[:2]]).jointly(rows, errors)
        table = with_ratios(table, logs.table(_TERMS, _MIX, names, level))
        noun, outcome, when = glm.mean_name, outcome_name(rows.design), settings.when
        direction = f"An effect is the difference in the {noun} of {outcome} {when}. "
        if not names[1:]:
            finding = sentence(
                noun, outcome, f"{when}, after adjustment", fits[1].means[0], table[1], level
            )
    by_stratum = homogeneity = None
    if strata is not None:
        within = (
            stratum_effects(glm, settings._replace(rows=separately), strata)
            if glm
            else [linear_effects(separately, variables, strata)]
        )
        by_stratum, homogeneity = within_strata(separately, within, strata, errors, names, level)
        notes += blank_strata(by_stratum)
    joints = covariate_steps(rows, effects, both.covariance, errors)
    modifiers = modifier_p_values(
        rows, own, covariates, cluster, kind, *map(ScoringStep, fits[1:2])
    )

    fitted = f" ({glm})" if glm else ""
    for warning in warnings:
        warn(warning)
    return Adjustment(
        f"Effect of {effect} on {rows.design.response}, from {counted(degrees.n, 'row')}\n"
        f"{direction}The last row is adjusted minus crude\nAdjusted model: {model}{fitted}\n"
        f"Standard errors: {in_words}, from both fits stacked; {percent(level)} intervals",
        table,
        (*warnings, *notes, _MEDIATOR),
        exposure=exposure,
        n=row_counts.used,
        level=level,
        test=both.test("Test that adjustment changes nothing", [-1, 1]),
        covariates=covariate_roles(covariates, joints, modifiers, 1 - level),
        strata=by_stratum,
        homogeneity=homogeneity,
        finding=finding,
    )


def _aliased(design: Design, solution: Solution, given: Formula) -> Iterator[Note]:
    stated = (term for term in design.terms if term.variables in given.terms)
    if aliased := [design.names[k] for t in stated for k in t.columns if not solution.kept[k]]:
        text = f"Left out as collinear with other columns: {listing(aliased, most=6)}."
        yield Note("aliased", text)


def _as_in_lm(
    both: JointEstimates,
    spec: CovarianceSpec,
    rows: Rows,
    solution: Solution,
    degrees: DegreesOfFreedom,
    own: list[Term],
    variables: list[Node],
) -> tuple[JointEstimates, str]:
    """The crude and adjusted effects under each fit's own clustered errors, and their name."""
    crude, std_errors, df = with_terms(rows, own, rows.design.formula.intercept), [], []
    for each, fit in ((crude, least_squares(crude)[0]), (rows, solution)):
        scores = Scores(each, fit, degrees.n, least_squares_scores(fit), None, degrees.counts_rank)
        with without_warnings():  # `adjust` gives its own
            covariance = estimate_covariance(spec, scores)[0]
        effects = Combinations.of(exposure_contrasts(each, variables)[0], fit, covariance)
        std_errors.append(effects.std_error)
        df.append(np.broadcast_to(effects.df, len(effects.estimate)))
    return both.with_errors(np.array(std_errors), np.array(df)), covariance.name


def _check(
    rows: Rows, solution: Solution, n: int, exposure: str, count: int, cluster: str | None
) -> None:
    if count > _MOST_CONTRASTS:
        raise BetahatError(
            f"`{exposure}` has {count:,} contrasts, and the limit is {_MOST_CONTRASTS}. "
            "Merge its levels."
        )
    if n <= solution.rank or solution.perfect:
        raise BetahatError(
            f"The adjusted model fits `{rows.design.response}` exactly, which leaves nothing to "
            "estimate errors from. Use fewer covariates."
        )
    if cluster and len(rows.groups[cluster]) < 2:
        raise BetahatError(f"`{cluster}` has a single cluster. Cluster by a finer column.")
