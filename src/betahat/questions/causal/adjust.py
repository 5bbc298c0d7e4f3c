"""An exposure's effect before and after adjustment, and the part that each covariate plays."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from warnings import catch_warnings

import numpy as np
import polars as pl

from betahat.covariance.clustered import few_clusters, twin_clusters
from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.sandwich import estimate_covariance
from betahat.covariance.scores import Scores, least_squares_scores
from betahat.covariance.spec import CovarianceSpec
from betahat.covariance.stacked import CORRECTED
from betahat.data.block import Kind
from betahat.data.opening import Data, as_source
from betahat.data.source import Source, as_names
from betahat.design.least_squares import least_squares
from betahat.design.prepare import (
    column_or_expression,
    expand_on,
    prepare,
    reading_notes,
)
from betahat.design.rows import Rows
from betahat.design.weights import weight_type_of
from betahat.display import Section
from betahat.errors import BetahatError, BetahatWarning, check_choice, check_fraction, warn
from betahat.estimators.glm.auxiliary import model_of, scan_response
from betahat.fit.combination import Combinations
from betahat.formula.design import Design
from betahat.formula.syntax import Node, column_node, quote_name
from betahat.formula.terms import Formula, Term
from betahat.inference.marginal.quantities import with_ratios
from betahat.linalg.solution import Solution
from betahat.notes import Note, option
from betahat.questions.causal.joint_estimates import JointEstimates
from betahat.questions.causal.modifiers import modifier_p_values
from betahat.questions.causal.ratios import outcome_name, sentence
from betahat.questions.causal.reformulate import columns_in, distinct, with_terms
from betahat.questions.causal.roles import covariate_roles
from betahat.questions.causal.standardised import (
    Linearised,
    Settings,
    Standardised,
    standardise,
    stratum_effects,
)
from betahat.questions.causal.strata import (
    blank_strata,
    check_strata,
    linear_effects,
    within_strata,
)
from betahat.questions.causal.submodels import (
    ColumnRegression,
    StackedEffects,
    covariate_steps,
    exposure_columns,
    exposure_contrasts,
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
    given, variables = _with_exposure(expand_on(formula, source, aside), exposure, source)
    groups = list(dict.fromkeys(filter(None, (cluster, strata))))
    glm = model_of(family, link)
    options: dict[str, Any] = {"weights": weights, "subset": subset, "groups": groups}
    options |= {"weight_type": weighting, "distribution": glm and glm.family.distribution}

    def rows_of(model: Formula) -> Rows:
        rows = prepare(model, source, **options)
        return with_terms(rows, model.terms, intercept=bool(rows.design.anchor))

    model, separately = given, rows_of(given)
    if strata:
        check_strata(separately, variables, strata)
        model = _with_strata(given, strata, separately.groups[strata].kind, source)
    if len(model.terms) == len(variables):
        raise BetahatError(f"There is nothing to adjust for. Add covariates beside `{exposure}`.")
    rows = separately if model is given else rows_of(model)
    if glm:
        scan_response(rows, glm.family)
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

    subsets, fits = _comparisons(rows.design, own, covariates), list[Standardised]()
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
    both = main.jointly(rows, kind, cluster, [degrees.n] * 2, degrees)
    errors = cov or "HC2 with Satterthwaite df"
    if cluster:
        warnings += twin_clusters(cluster, rows.groups[cluster])
        name = "CR2" if kind == CORRECTED else "CR1"
        if not glm:
            both, name = _as_in_lm(both, spec, rows, solution, degrees, own, variables)
        errors = f"clustered by {cluster} ({cov or name})"
        notes += few_clusters(both.covariance.df) if kind != CORRECTED else ()
    warnings += [_NO_ERROR] if np.isnan(both.covariance.own_df).any() else []
    table, finding = both.table(_TERMS, _MIX, names, level), None
    effect, direction = _described(rows, exposure, variables)
    if glm:
        stack = StackedEffects([fit.effect(ratios=True) for fit in fits[:2]])
        logs = stack.jointly(rows, kind, cluster, [degrees.n] * 2, degrees)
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
        by_stratum, homogeneity = within_strata(
            separately, within, strata, cluster, kind, degrees, names, level
        )
        notes += blank_strata(by_stratum)
    plain = "CR1" if cluster else "HC0" if cov == "HC0" else "HC1"
    joints = covariate_steps(rows, effects, both.covariance, cluster, degrees, plain)
    modifiers = modifier_p_values(rows, own, covariates, cluster, kind, *map(Linearised, fits[1:2]))

    fitted = f" ({glm.family.name}, {glm.link.function} link)" if glm else ""
    for warning in warnings:
        warn(warning)
    return Adjustment(
        f"Effect of {effect} on {rows.design.response}, from {counted(degrees.n, 'row')}\n"
        f"{direction}The last row is adjusted minus crude\nAdjusted model: {model}{fitted}\n"
        f"Standard errors: {errors}, from both fits stacked; {percent(level)} intervals",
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


def _comparisons(design: Design, own: list[Term], covariates: list[Term]) -> list[tuple[int, ...]]:
    """The columns of the crude and adjusted models; then, given each covariate and all but it."""
    columns, terms = {term.variables: term.columns for term in design.terms}, design.formula.terms
    models = [own, list(terms)]
    for term in covariates:
        models.append([other for other in terms if other in own or set(other) <= set(term)])
        models.append([other for other in terms if not set(term) <= set(other)])
    return [
        tuple(sorted({*design.anchor, *(k for t in model for k in columns[t])})) for model in models
    ]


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
        with catch_warnings(action="ignore", category=BetahatWarning):  # `adjust` gives its own
            covariance = estimate_covariance(spec, scores)[0]
        effects = Combinations.of(exposure_contrasts(each, variables)[0], fit, covariance)
        std_errors.append(effects.std_error)
        df.append(np.broadcast_to(effects.df, len(effects.estimate)))
    return both.with_errors(np.array(std_errors), np.array(df)), covariance.name


def _described(rows: Rows, exposure: str, variables: list[Node]) -> tuple[str, str]:
    """The exposure as the model has it, and a sentence on which way its effect runs."""
    first, response = variables[0], rows.design.response
    if (levels := rows.design.levels.get(first.code)) is None:
        name = exposure if variables[1:] else first.label
        if exposure_columns(rows.design, variables)[1:]:
            return name, ""
        if rows.design.kinds.get(first.code) == "boolean":
            return name, f"An effect is the mean {response} at TRUE minus that at FALSE. "
        return name, f"An effect is the change in {response} as {name} rises by 1. "
    reference, *others = levels.labels
    other = "each level" if others[1:] else others[0]
    return (
        f"{exposure} ({other} against {reference})",
        f"An effect is the mean {response} at {other} minus that at {reference}. ",
    )


def _with_strata(formula: Formula, strata: str, kind: Kind, source: Source) -> Formula:
    """The formula with the strata as a factor, unless it already has a term for their column."""
    node = column_node(strata)
    own = [term[0] for term in formula.terms if len(term) == 1] + [formula.response]
    if any(columns_in(each, source) == columns_in(node, source) for each in own):
        return formula
    if kind not in ("text", "boolean"):
        node = column_or_expression("strata", f"factor({quote_name(strata)})", source)
    return formula._replace(terms=distinct([*formula.terms, (node,)]))


def _with_exposure(formula: Formula, exposure: str, source: Source) -> tuple[Formula, list[Node]]:
    """The formula with the exposure's main effects, and its variables.

    A column stands for every variable made from it alone. A term like I(age > 65) is just itself.
    """
    node = column_or_expression("exposure", exposure, source)
    columns = columns_in(node, source)
    if columns & columns_in(formula.response, source):
        raise BetahatError(f"`{exposure}` is in the response, so it cannot be the exposure.")
    variables = []
    for variable in formula.variables if node.form == "name" else ():
        used = columns_in(variable, source)
        if used == columns:
            variables.append(variable)
        elif used > columns:
            raise variable.span.error(
                "This mixes the exposure with a covariate. Write an interaction with `*`."
            )
    if not variables:
        if node.form not in ("name", "call"):
            raise node.span.error("The exposure must be a column or a term, such as log(dose).")
        variables = [node]
    if any(len(set(term) & set(variables)) > 1 for term in formula.terms):
        raise BetahatError(
            f"A term multiplies `{exposure}` by itself. Write the product inside I()."
        )
    terms = distinct([*((v,) for v in variables), *formula.terms])
    return formula._replace(terms=terms), variables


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
