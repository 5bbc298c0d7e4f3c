"""An exposure's effect before and after adjustment, and the part that each covariate plays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.opening import Data, as_source
from betahat.data.source import Source, as_names
from betahat.data.summaries import Moments
from betahat.display import Section
from betahat.errors import BetahatError, check_fraction, warn
from betahat.formula.syntax import Node
from betahat.formula.terms import Formula, Term, term_name
from betahat.linalg.matrix import Matrix
from betahat.linalg.solution import Solution, solve
from betahat.model.covariances.clustered import few_clusters
from betahat.model.covariances.sandwich import Errors, estimate_covariance
from betahat.model.lm import least_squares
from betahat.model.prepare import column_or_expression, expand_on, prepare, reading_notes
from betahat.model.rows import Batch, Rows
from betahat.questions.causal.reformulate import columns_in, distinct, with_terms
from betahat.questions.causal.submodels import (
    Effect,
    Joint,
    Stratum,
    effect_in,
    exposure_contrasts,
    jointly,
)
from betahat.results import Test, Titled, estimate_table, f_test
from betahat.wording import counted, listing, percent

T = TypeVar("T")

_MOST_CONTRASTS = 100
_MOST_STRATUM_ESTIMATES = 200
_MOST_COVARIATES = 50
# A robust test of more columns than this rejects far too often.
_MOST_INTERACTION_COLUMNS = 30
_CONFOUNDS = 0.1
_SHARPENS = 0.95
_MEDIATOR = (
    "The data alone cannot tell a confounder from a mediator. If the exposure affects a covariate, "
    "adjusting for it removes part of the effect: leave it out."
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
    """

    exposure: str
    n: int
    level: float
    test: Test
    covariates: pl.DataFrame
    strata: pl.DataFrame | None
    homogeneity: Test | None

    def sections(self) -> Iterator[Section]:
        yield from super().sections()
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
    weights: str | None = None,
    cluster: str | None = None,
    subset: str | None = None,
    level: float = 0.95,
) -> Adjustment:
    """Compare an exposure's effect with and without the other terms, on the same rows.

    The two estimates are correlated, so their errors come from both fits' equations stacked
    (HC0, with t on n − k degrees of freedom), which gives a valid test of the change.

    Args:
        formula: The adjusted model, such as "fev ~ smoke + age + height".
        data: A file, a table, or a dict of columns. A row with a missing value is dropped.
        exposure: A column or a term, numeric or categorical. It is added if the formula lacks it.
            Under an interaction, its effect is averaged over the rows.
        strata: A column within each of whose levels the adjusted model is also fitted.
        weights: A column or an expression.
        cluster: A column within whose groups the errors may be correlated.
        subset: A condition on the rows.
        level: The confidence level.
    """
    level, source, clusters = check_fraction("level", level), as_source(data), as_names(cluster)
    if len(clusters) > 1 or len(as_names(strata)) > 1:
        raise BetahatError("`cluster` and `strata` each take one column.")
    cluster, strata = next(iter(clusters), None), next(iter(as_names(strata)), None)
    aside = [name for name in (cluster, weights) if isinstance(name, str) and source.find(name)]
    model, variables = _with_exposure(expand_on(formula, source, aside), exposure, source)
    groups = list(dict.fromkeys(filter(None, (cluster, strata))))
    rows = prepare(model, source, weights=weights, subset=subset, groups=groups)
    rows = with_terms(rows, model.terms, intercept=bool(rows.design.anchor))
    solution, census = least_squares(rows)
    names, contrasts = exposure_contrasts(rows, variables)
    own = [term for term in model.terms if set(term) <= set(variables)]
    _check(rows, solution, census.used, exposure, len(names), cluster)

    def effect(terms: Sequence[Term]) -> Effect:
        places = [k for t in rows.design.terms if t.variables in terms for k in t.columns]
        return effect_in(solution, contrasts, np.array([*rows.design.anchor, *places]))

    crude, adjusted = effect(own), effect(model.terms)
    if (lost := np.isnan(adjusted.estimate)).any():
        raise BetahatError(
            f"The effect of `{names[lost.argmax()]}` cannot be estimated: it never varies once "
            "the other terms are fixed. Remove those that determine it."
        )
    notes, warnings = reading_notes(rows)
    notes += census.notes()
    if aliased := [rows.design.names[k] for k in np.flatnonzero(~solution.kept)]:
        warnings.append(f"Left out for following from other columns: {listing(aliased, most=6)}.")
    covariates = [term for term in model.terms if not set(term) & set(variables)]
    if len(own) + len(covariates) < len(model.terms):
        notes.append(f"The effect of `{exposure}` varies with other terms: this is its average.")
    if len(covariates) > _MOST_COVARIATES:
        notes.append(f"Roles are worked out for at most {_MOST_COVARIATES} covariates.")
        covariates = []
    sets = [[crude, adjusted]]
    for term in covariates:
        alone = [other for other in model.terms if other in own or set(other) <= set(term)]
        without = [other for other in model.terms if not set(term) <= set(other)]
        sets.append([crude, effect(alone), effect(without), adjusted])
    if strata is not None:
        sets.append(_within_strata(rows, variables, strata, len(names), cluster))
    both, *joints = jointly(rows, sets, cluster, census.used - solution.rank)
    notes += few_clusters(both.df) if cluster else ()
    by_stratum = homogeneity = None
    if strata is not None:
        by_stratum, homogeneity = _strata_table(joints.pop(), rows, strata, names, level)
        notes += _blank_strata(by_stratum)
    modifiers = [_modifier_p_value(rows, own, term, cluster) for term in covariates]
    for warning in warnings:
        warn(warning)
    errors = f"clustered by {cluster}" if cluster else "HC0"
    return Adjustment(
        f"Effect of {_described(rows, exposure, variables)} on {rows.design.response}, "
        f"from {counted(census.used, 'row')}\nAdjusted model: {model}\n"
        f"Standard errors: {errors}, from both fits stacked; {percent(level)} intervals",
        _table(both, ["crude", "adjusted", "change"], [[1, 0], [0, 1], [-1, 1]], names, level),
        (*warnings, *notes, _MEDIATOR),
        exposure,
        census.used,
        level,
        both.test("Test that adjustment changes nothing", [-1, 1]),
        _roles(covariates, joints, modifiers, 1 - level),
        by_stratum,
        homogeneity,
    )


def _described(rows: Rows, exposure: str, variables: list[Node]) -> str:
    """The exposure as the model has it, with what a categorical one is compared against."""
    first = variables[0]
    if (levels := rows.design.levels.get(first.code)) is None:
        return exposure if variables[1:] else first.label
    reference, *others = levels.labels
    return f"{exposure} ({'each level' if others[1:] else others[0]} against {reference})"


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
    if len(terms := distinct([*((v,) for v in variables), *formula.terms])) == len(variables):
        raise BetahatError(f"There is nothing to adjust for. Add covariates beside `{exposure}`.")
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


def _table(
    joint: Joint, terms: Sequence[str], mix: object, names: list[str], level: float
) -> pl.DataFrame:
    """An estimate table. With several contrasts, each term has a row for each."""
    labels = [term for term in terms for _ in names]
    table = estimate_table(labels, *joint.std_errors(mix), joint.df, level)
    return table.insert_column(1, pl.Series("contrast", names * len(terms))) if names[1:] else table


def _within_strata(
    rows: Rows, exposure: list[Node], strata: str, count: int, cluster: str | None
) -> list[Effect]:
    levels = rows.groups[strata]
    if not 1 < len(levels) <= max(_MOST_STRATUM_ESTIMATES // count, 2):
        raise BetahatError(
            f"`{strata}` has {counted(len(levels), 'value')}, and strata need 2 to "
            f"{max(_MOST_STRATUM_ESTIMATES // count, 2)}. Give a column of a few groups."
        )
    sizes = levels.counts.tolist()
    return [_within(rows, exposure, (strata, k), n, cluster) for k, n in enumerate(sizes)]


def _within(
    rows: Rows, exposure: list[Node], stratum: Stratum, n: int, cluster: str | None
) -> Effect:
    def inside(batch: Batch) -> Matrix:
        return batch.whitened().take(
            np.flatnonzero(rows.group_codes(batch, stratum[0]) == stratum[1])
        )

    def blocks(measure: Callable[[Matrix], T]) -> T:
        return rows.reduce(lambda batch: measure(inside(batch)))

    solution = solve(blocks(Matrix.cross).toarray(), n, blocks, rows.shift)
    effect = effect_in(solution, exposure_contrasts(rows, exposure, stratum)[1])
    scarce = n <= solution.rank or (cluster is not None and _one_cluster(rows, stratum, cluster))
    estimate = effect.estimate * (np.nan if scarce else 1)
    return effect._replace(estimate=estimate, stratum=stratum)


def _one_cluster(rows: Rows, stratum: Stratum, cluster: str) -> bool:
    """Whether a stratum lies within one cluster, where its scores sum to zero."""

    def clusters(batch: Batch) -> Moments:
        inside = rows.group_codes(batch, stratum[0]) == stratum[1]
        return Moments(rows.group_codes(batch, cluster)[inside].astype(float))

    found = rows.reduce(clusters)
    return found.low == found.high


def _strata_table(
    joint: Joint, rows: Rows, strata: str, names: list[str], level: float
) -> tuple[pl.DataFrame, Test]:
    sizes = rows.groups[strata].counts
    terms, each = [f"{strata}[{label}]" for label in rows.groups[strata].labels], np.eye(len(sizes))
    table = _table(joint, terms, each, names, level).with_columns(n=np.repeat(sizes, len(names)))
    fullest = int(np.isnan(joint.estimates).sum(axis=1).argmin())
    differences = np.delete(each - each[fullest], fullest, axis=0)
    return table, joint.test(f"Test of one adjusted effect in every level of {strata}", differences)


def _blank_strata(table: pl.DataFrame) -> Iterator[str]:
    if blank := dict.fromkeys(table.filter(pl.col("estimate").is_nan())["term"]):
        yield (
            f"An estimate is missing in {listing(blank)}: there are too few rows or clusters "
            "there, or the exposure does not vary enough."
        )


def _modifier_p_value(rows: Rows, own: list[Term], term: Term, cluster: str | None) -> float | None:
    """The robust test of the exposure's interaction with a term, placed last in the model."""
    design, products = rows.design, [exposure + term for exposure in own]
    widths = {each.variables: len(each.columns) for each in design.terms}
    if widths[term] * sum(widths[exposure] for exposure in own) > _MOST_INTERACTION_COLUMNS:
        return None
    others = [t for t in design.formula.terms if not any(set(p) <= set(t) for p in products)]
    rows = with_terms(rows, [*others, *products], design.formula.intercept)
    solution, census = least_squares(rows)
    added = int(solution.kept[rows.design.terms[len(others)].columns.start :].sum())
    if not added or solution.perfect or census.used <= solution.rank:
        return None
    errors = Errors.of(None if cluster else "HC3", cluster)
    with np.errstate(divide="ignore", invalid="ignore"):
        covariance = estimate_covariance(errors, rows, solution, census.used)[0]
    statistic, df = covariance.wald(
        np.eye(solution.rank)[-added:], solution.coordinates[-added:, -1]
    )
    return None if np.isnan(statistic) else f_test("", statistic, added, df).p_value


def _largest(changes: Array, std_errors: Array) -> float:
    """The change of the contrast that moves by the most standard errors."""
    return float(changes[np.argmax(np.abs(changes) / np.where(std_errors > 0, std_errors, np.inf))])


def _roles(
    covariates: list[Term], joints: list[Joint], modifiers: list[float | None], alpha: float
) -> pl.DataFrame:
    """A confounder moves the estimate by a tenth, and by more than chance would."""
    records, bar = [], alpha / max(len(covariates), 1)
    for term, joint, p_value in zip(covariates, joints, modifiers, strict=True):
        std_errors = joint.std_errors(np.eye(4))[1].reshape(4, -1)
        changes, roles = [], []
        for mix, after in (([-1, 1, 0, 0], 1), ([0, 0, -1, 1], 3)):
            change = joint.combine(mix)[0]
            changes.append(_largest(change, std_errors[after]))
            large = (np.abs(change) >= _CONFOUNDS * np.abs(joint.estimates[after])).any()
            if large and joint.test("", mix).p_value < alpha / 2:
                roles = ["confounder"]
        ratio = float(np.mean(std_errors[3] / std_errors[2]))
        if p_value is not None and p_value < bar:
            roles.append("modifier")
        if "confounder" not in roles and ratio < _SHARPENS:
            roles.append("precision")
        records.append((term_name(term), *changes, ratio, p_value, ", ".join(roles) or "none"))
    numbers = ("change_alone", "change_last", "se_ratio", "modifier_p_value")
    schema = {"term": pl.String} | dict.fromkeys(numbers, pl.Float64) | {"role": pl.String}
    return pl.DataFrame(records, schema, orient="row")
