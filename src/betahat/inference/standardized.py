"""A fit's coefficients with the response and the numeric predictors in standard deviations."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from betahat.arrays import Array
from betahat.data.summaries import Moments
from betahat.design.batch import Batch
from betahat.errors import BetahatError
from betahat.fit.combination import Combinations
from betahat.fit.fit import Fit
from betahat.formula import functions
from betahat.formula.recoding import column_products
from betahat.formula.syntax import Node


def standardized(fit: Fit) -> Combinations:
    """The coefficients that a fit to centred and scaled variables would have.

    A variable stays uncentred if centring would change the model, as in `y ~ x:z`. Factors, truth
    values and the response of a generalised linear model stay as they are.
    """
    design, products = fit.design, column_products(fit.design)
    numeric = [
        node
        for node in design.formula.variables
        if node.code not in design.levels and functions.kind_of(node, design.kinds) != "boolean"
    ]
    parts = [(v.code, j) for v in numeric for j in range(functions.basis_width(v) or 1)]
    (*means, mean_y), (*sds, sd_y) = _moments(fit, numeric)
    if fit.link.generalized:
        mean_y, sd_y = 0, 1
    elif not sd_y:
        raise BetahatError("The response never varies, so it cannot be standardised.")
    places = {product: place for place, product in enumerate(products)}
    sd: dict[object, float] = dict(zip(parts, sds, strict=True))
    centres = {
        part: mean
        for part, mean in zip(parts, means, strict=True)
        if all(product - {part} in places for product in products if part in product)
    }
    # Each x is mean + sd·z, so a product of several adds to the column of every part of it.
    k = np.zeros((len(products),) * 2)
    for column, product in enumerate(products):
        centred = [part for part in centres if part in product]
        for gone in (c for size in range(len(centred) + 1) for c in combinations(centred, size)):
            k[places[product.difference(gone)], column] = np.prod([centres[part] for part in gone])
    k *= np.array([np.prod([sd.get(part, 1) or 1 for part in each]) for each in products])[:, None]
    found = fit.constrain(k / sd_y, np.isin(range(len(k)), design.anchor) * mean_y / sd_y)
    own = fit.reported  # beside an aliased column, a slope keeps the meaning it has in the fit
    alone = np.count_nonzero(k, axis=1) == 1
    alone[design.anchor] = False
    estimable = np.where(alone, own.estimable, found.estimable)
    estimate = np.where(alone, own.estimate * k.diagonal() / sd_y, found.estimate)
    return found._replace(estimate=estimate, estimable=estimable)


def _moments(fit: Fit, numeric: list[Node]) -> tuple[Array, Array]:
    """The means and standard deviations of the variables' columns, and last of the response."""
    rows = fit.require_rows("Standardising")

    def measure(batch: Batch) -> list[Moments]:
        values = np.vstack([*(batch.frame.values[v.code] for v in numeric), rows.response(batch)])
        weights = fit.averaging_weights(batch)
        return [Moments(each, weights) for each in values.astype(float)]

    means, variances = np.array([(m.mean, m.squares / m.n) for m in rows.reduce(measure)]).T
    return means, np.sqrt(variances * fit.n / max(fit.n - 1, 1))
