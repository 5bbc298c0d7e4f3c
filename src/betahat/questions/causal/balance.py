"""How alike the two arms are: balance of the covariates, and overlap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from betahat.arrays import Array, Mask
from betahat.data.source import in_blocks
from betahat.linalg.matrix import Matrix, with_entries
from betahat.notes import Note, option
from betahat.questions.causal.estimators import TIED, Study
from betahat.wording import amount, counted, listing

TRIM_OR_SUBSET = option("trim") + " or " + option("subset")
# A row with this fraction of the average chance of being in an arm has few counterparts there.
_EXTREME = 0.02
_NEVER = 1e-6
_MANY_EXTREME = 0.01
_MANY_OUTSIDE = 0.1
_IMBALANCED = 0.1
_FEW_EFFECTIVE = 0.25
_ROUNDING = 1e-12
_SAMPLE = 500


def balance_table(
    names: Sequence[str], matrix: Matrix, shift: Array, treated: Mask, weights: Array, pooled: bool
) -> pl.DataFrame:
    """Each column's mean by arm, and the standardised difference before and after weighting.

    Both differences are in units of the unweighted standard deviation: the root of the two arms'
    mean variance if `pooled`, else that of the treated.
    """

    def measure(rows: slice) -> tuple[Array, Array, Array]:
        block, arms = matrix.take(rows), np.array([~treated[rows], treated[rows]], float)
        shares, sparse = np.vstack([arms, arms * weights[rows]]), block.sparse
        squared = None if sparse is None else with_entries(sparse, sparse.data**2)
        squares = Matrix(block.dense**2, block.at, squared).transposed_dot(arms)
        return shares.sum(axis=1, keepdims=True), block.transposed_dot(shares).T, squares.T

    totals, sums, squares = in_blocks(measure, matrix.n, len(matrix.dense))
    sizes = totals[:2]
    means, squares = sums / totals, squares / sizes
    variances = squares - means[:2] ** 2
    variances[variances <= _ROUNDING * squares] = 0
    variances *= sizes / (sizes - 1)
    both = variances.mean(axis=0)
    spread = np.sqrt(np.where(pooled | (variances[1] == 0), both, variances[1]))
    before, after = (means[1::2] - means[::2]) / np.where(spread > 0, spread, np.inf)
    columns = {
        "mean_treated": means[1] + shift,
        "mean_control": means[0] + shift,
        "smd_before": before,
        "smd_after": np.where(np.abs(after) < 1e-9, 0, after),
    }
    table = {name: values[1:-1] for name, values in columns.items()}
    return pl.DataFrame({"term": pl.Series(names[1:], dtype=pl.String)} | table)


def imbalance(balance: pl.DataFrame) -> Iterator[Note]:
    names, after = balance["term"].to_list(), np.abs(balance["smd_after"].to_numpy())
    if worst := [j for j in np.argsort(-after) if after[j] > _IMBALANCED]:
        shown = listing((f"`{names[j]}` ({after[j]:.2f})" for j in worst), quote="", most=5)
        yield Note(
            "imbalance",
            f"After adjustment the arms still differ by over {_IMBALANCED} standard deviations in "
            f"{shown}.",
            "Try curves or interactions in "
            + option("propensity")
            + ", or "
            + option("trim")
            + ".",
        )


def effective_sizes(study: Study, weights: Array) -> Iterator[Note]:
    """A note where a few rows carry an arm, by Kish's (Σw)²/Σw²."""
    for name, arm in zip(("control", "treated"), study.arms, strict=True):
        own, count = weights * arm, int(np.count_nonzero(arm))
        if (effective := own.sum() ** 2 / (own @ own)) < _FEW_EFFECTIVE * count:
            yield Note(
                "uneven_weights",
                f"The weights are uneven: the {counted(count, f'{name} row')} count for about "
                f"{effective:,.0f}, so the standard error is itself uncertain.",
            )


def coarseness(bias: float, std_error: float) -> Iterator[Note]:
    if abs(bias) > std_error / 2:
        yield Note(
            "coarse_strata",
            f"The arms still differ within strata, which may bias the estimate by about "
            f"{amount(bias, 2)}.",
            "Use more " + option("strata") + ", or " + option("method", "aipw") + ".",
        )


def poor_overlap(study: Study, columns: Array, names: Sequence[str]) -> Note | None:
    """A warning if target rows lack counterparts in the other arm, by propensity or by range."""
    if not (finding := _extreme_propensities(study) or _outside_range(study, columns, names)):
        return None
    other = "" if study.on_treated else ", or " + option("estimand", "ATT")
    return Note(
        "poor_overlap",
        f"The arms overlap poorly: {finding}. The estimate rests on extrapolation or on a few "
        "rows.",
        "Use " + TRIM_OR_SUBSET + other + ".",
    )


def _extreme_propensities(study: Study) -> str | None:
    # Where treatment is rare, a small propensity is no fault: measure it against the average.
    e, share = study.propensity[study.target], study.treated.mean()
    chance = (1 - e) / (1 - share)
    if not study.on_treated:
        chance = np.minimum(chance, e / share)
    extreme = np.count_nonzero(chance < _EXTREME)
    if extreme <= _MANY_EXTREME * study.size and chance.min() >= _NEVER:
        return None
    return (
        f"{extreme:,} of {counted(study.size, 'row')} had almost no chance of being in one of "
        f"them, with propensities as far out as {amount(e[chance.argmin()], 3)}"
    )


def _outside_range(study: Study, columns: Array, names: Sequence[str]) -> str | None:
    """What a logistic model can miss, such as a treatment given only at both ends of a scale."""
    rows = [np.flatnonzero(arm) for arm in study.arms]
    pairs = [(0, 1)] if study.on_treated else [(0, 1), (1, 0)]
    # Of m draws from the same distribution, about 2m/n lie outside the range of n others.
    by_chance = sum(2 * len(rows[seekers]) / len(rows[others]) for others, seekers in pairs)
    limit = _MANY_OUTSIDE * study.size + min(3 * by_chance, study.size / 2)
    labels = [*(f"`{name}`" for name in names), "the propensity"]
    for label, values in zip(labels, [*columns, study.propensity], strict=True):
        # Most columns are cleared by the narrower ranges of a few rows of each arm.
        few = [values[each[:: len(each) // _SAMPLE + 1]] for each in rows]
        low, high = max(each.min() for each in few), min(each.max() for each in few)
        if np.count_nonzero((values < low) | (values > high)) <= limit:
            continue
        arms, slack = [values.take(each) for each in rows], TIED * (values is study.propensity)
        outside = sum(
            np.count_nonzero(arms[seekers] < arms[others].min() - slack)
            + np.count_nonzero(arms[seekers] > arms[others].max() + slack)
            for others, seekers in pairs
        )
        if outside > limit:
            return (
                f"in {outside / study.size:.0%} of the rows, {label} lies outside its range in "
                "the other arm"
            )
    return None
