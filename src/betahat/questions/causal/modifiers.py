"""Whether each covariate modifies an exposure's effect: robust tests of their interactions.

Each test adds its own columns to one model. With those columns made orthonormal to the model's,
the test needs only their corner of the meat, and a row's leverage is the model's plus its squared
length in them. So one pass fits all the larger models, and one more gives all their sandwiches.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.covariance.degrees import DegreesOfFreedom
from betahat.covariance.influences import ClusterInfluences, RowInfluences
from betahat.covariance.products import cluster_codes
from betahat.covariance.stacked import CORRECTED, Stacked
from betahat.design.batch import Batch, Transform
from betahat.design.least_squares import least_squares
from betahat.design.rows import Rows
from betahat.formula.terms import Term
from betahat.linalg.lengths import RowLengths
from betahat.questions.causal.reformulate import with_terms
from betahat.questions.causal.submodels import ColumnRegression
from betahat.results import f_tail

# A robust test of more columns than this rejects far too often.
_MOST_COLUMNS = 30
# A variance this small beside the classical one is rounding error.
_VANISHING = 1e-14


class _Interaction(NamedTuple):
    """The model with one covariate's interaction, in the columns of the one with them all.

    Attributes:
        columns: Takes a row to its residual, and then to its part in each added direction.
        effects: The response in those directions.
    """

    columns: Array
    effects: Array
    rss: float
    degrees: DegreesOfFreedom

    def p_value(self, covariance: Stacked, guarded: bool) -> float | None:
        """If `guarded`, no less than the classical one: a cell with no events has no spread."""
        each, residual = np.eye(q := len(self.effects)), self.degrees.residual
        least = np.linalg.eigvalsh(covariance.matrix(each))[0]
        if least <= _VANISHING * self.rss / residual or np.isnan(covariance.own_df).any():
            return None
        statistic, df = covariance.wald(each, self.effects)
        if np.isnan(statistic):
            return None
        classical = float(np.mean(self.effects**2)) / self.rss * residual
        return float(max(f_tail(statistic, q, df), f_tail(classical, q, residual) * guarded))


def modifier_p_values(
    rows: Rows,
    exposure: Sequence[Term],
    covariates: Sequence[Term],
    cluster: str | None,
    kind: str,
    *linearised: Transform,
) -> list[float | None]:
    """The test of each covariate's interaction with the exposure, placed last in the model.

    Unless the `kind` of errors is the default, it uses HC3, or CR1 with a `cluster`. None stands
    for a test that cannot be made. A generalised linear model is tested as `linearised`.
    """
    kind = kind if kind == CORRECTED else "CR1" if cluster else "HC3"
    design = rows.design
    widths = {term.variables: len(term.columns) for term in design.terms}
    families: defaultdict[tuple[tuple[Term, ...], Term], list[Term]] = defaultdict(list)
    for term in covariates:
        if widths[term] * sum(widths[own] for own in exposure) <= _MOST_COLUMNS:
            products = [set(own + term) for own in exposure]
            others = tuple(t for t in widths if not any(p <= set(t) for p in products))
            # Another covariate's products could change how a factor in an interaction is coded.
            apart = len(term) > 1 and any(variable.code in design.levels for variable in term)
            families[others, term if apart else ()].append(term)
    found: dict[Term, float | None] = {}
    for (others, _), terms in families.items():
        products_last = [*others, *(own + term for term in terms for own in exposure)]
        whole = with_terms(rows, products_last, design.formula.intercept).transformed(*linearised)
        found |= _tests(whole, terms, len(exposure), cluster, kind)
    return [found.get(term) for term in covariates]


def _tests(
    rows: Rows, covariates: list[Term], each: int, cluster: str | None, kind: str
) -> dict[Term, float | None]:
    """The model's last terms are the covariates' products: `each` for one, then for the next."""
    solution, row_counts = least_squares(rows)
    edges = [term.columns.start for term in rows.design.terms[-each * len(covariates) :: each]]
    edges.append(len(rows.design.names))
    rank, models = int(solution.kept[: edges[0]].sum()), {}
    for term, start, stop in zip(covariates, edges, edges[1:], strict=False):
        model = ColumnRegression.of(solution, [*range(edges[0]), *range(start, stop)])
        own = model.solution
        if rank < own.rank < row_counts.used and not own.perfect:
            columns = model.widened(np.column_stack([-own.theta, own.basis[:, rank:]]))
            effects = own.coordinates[rank:, -1]
            models[term] = _Interaction(
                columns, effects, own.rss, DegreesOfFreedom(row_counts.used, own.rank)
            )
    if not models:
        return {}
    lengths = RowLengths(solution.basis[:, :rank], rows.design.dense_at)

    def measure(batch: Batch) -> list[Any]:
        x, clusters = batch.whitened(), cluster_codes(rows, batch, cluster)
        products = (x.dot(model.columns) for model in models.values())
        parts = ((each[0], each[1:]) for each in products)
        if clusters:
            # A cluster has about as much leverage again through the covariate's own coefficient.
            constant = x.dot(rows.shift.anchor) if rows.transforms else np.sqrt(batch.weights)
            return [ClusterInfluences(a, e, constant, clusters, "HC3") for e, a in parts]
        shared = lengths(x)
        return [
            RowInfluences.of(kind, a, e, shared + np.einsum("ij,ij->j", a, a), batch.n)
            for e, a in parts
        ]

    return {
        term: model.p_value(
            sums.covariance(kind, [model.degrees] * len(model.effects), model.degrees),
            bool(rows.transforms),
        )
        for (term, model), sums in zip(models.items(), rows.reduce(measure), strict=True)
    }
