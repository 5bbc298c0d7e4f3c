"""A fit's covariance. In the orthonormal basis a sandwich's bread is I, which leaves its meat."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from betahat.arrays import Indices
from betahat.covariance.clustered import check_clusters, one_way
from betahat.covariance.covariance import Covariance
from betahat.covariance.jackknife import jackknife
from betahat.covariance.meat import Meat
from betahat.covariance.products import ScoreProducts, leverage_factors
from betahat.covariance.scores import Scores
from betahat.covariance.serial import default_lags, long_blocks, newey_west, periods_of, row_scores
from betahat.covariance.spec import SERIAL, CovarianceSpec
from betahat.covariance.two_way import two_way
from betahat.covariance.unmeasured import unmeasured
from betahat.covariance.widened import widened_to
from betahat.design.batch import Batch
from betahat.design.demeaning import absorbed_leverage, demeaning_of
from betahat.errors import BetahatError, warn
from betahat.linalg.lengths import RowLengths
from betahat.linalg.roots import square_root
from betahat.notes import Note, option
from betahat.wording import counted

_NO_VARIATION = Note(
    "no_variation_between_clusters",
    "There are no standard errors: the model fits each cluster's own mean, which leaves no "
    "variation between clusters to measure.",
    "Cluster by something other than the groups compared, or use " + option("cov", "HC3") + ".",
)
_ENOUGH_PERIODS = 50
_VANISHING = 1e-9
# With this many rows for each coefficient, HC3 holds for overdispersed counts.
_AMPLE_ROWS = 100


def estimate_covariance(spec: CovarianceSpec, scores: Scores) -> tuple[Covariance, list[Note]]:
    """The covariance of the estimates, and notes on it."""
    scores = scores._replace(clusters=spec.clusters)
    rows, solution, degrees = scores.rows, scores.solution, scores.degrees
    notes = [note for name in spec.clusters for note in check_clusters(rows, name)]
    if spec.kind == "classical" or not degrees.residual or not solution.rank:
        variance = scores.dispersion if spec.kind == "classical" else None
        if variance is None:
            variance = solution.rss / degrees.residual if degrees.residual else np.nan
        return Covariance("classical", "classical", degrees.of_tests(), variance**0.5), notes
    with rows.between_passes():
        meat = Meat(scores)
        if spec.kind in SERIAL:
            spec.check_source(rows.source)
            covariance, cautions = _serial(meat, spec)
        elif len(spec.clusters) == 2:
            covariance, cautions = two_way(meat, spec.clusters, spec.adaptive)
        elif spec.clusters:
            covariance, cautions = one_way(meat, spec)
        else:
            covariance, cautions = _heteroskedastic(meat, spec), []
    notes += cautions
    if solution.perfect:  # the residuals are rounding error, of which the fit itself warns
        return replace(covariance, root=np.zeros((solution.rank,) * 2)), notes
    assert covariance.root is not None
    vanishes = np.abs(covariance.root).max() < _VANISHING * meat.unit
    if vanishes and spec.clusters and solution.rank > bool(demeaning_of(rows)):
        warn(_NO_VARIATION)
        return replace(covariance, undefined=np.eye(solution.rank)), [_NO_VARIATION]
    lost = solution.kept & ~meat.measured(covariance)
    lost[0] &= not demeaning_of(rows)  # that intercept is not reported
    if lost.any():
        notes.append(_no_error(covariance.name, meat.named(lost), spec))
    return covariance, notes


def _heteroskedastic(meat: Meat, spec: CovarianceSpec) -> Covariance:
    """Σωᵢqᵢqᵢᵀ, where ω is e², e²·n/(n − k), e²/(1 − h) or e²/(1 − h)², for leverage h."""
    kind, basis = spec.kind, meat.solution.basis
    leverage = RowLengths(basis, meat.rows.design.dense_at) if kind in ("HC2", "HC3") else None
    if leverage and not spec.adaptive and (demeaning := demeaning_of(meat.rows)):
        demeaning.require_exact(
            kind, "Use " + option("cov", "HC1") + " or " + option("cluster") + "."
        )

    def measure(batch: Batch) -> ScoreProducts:
        x, residuals = meat.scores(batch)
        if leverage:
            own = leverage(x) + absorbed_leverage(meat.rows, batch, x)
            residuals *= leverage_factors(kind, own / batch.copies)
        if batch.frame.copies is not None:  # each copy has its own score, to be squared
            residuals = residuals / np.sqrt(batch.copies)
        return ScoreProducts(meat.steady(x), residuals)

    root = square_root(meat.in_basis(meat.rows.reduce(measure).matrix(kind, meat.degrees)))
    description = f"heteroskedasticity-robust ({kind})"
    df = meat.degrees.of_tests()
    usual = meat.covariance(kind, description, root, df, unmeasured(meat, root))
    if not spec.adaptive or meat.n >= _AMPLE_ROWS * len(root):
        return usual
    # A sandwich of few, skewed counts is often too small, and a pooled dispersion is steadier.
    pooled = np.eye(len(root)) * meat.n / meat.degrees.residual
    return widened_to(meat, usual, pooled, usual.df, "a quasi-likelihood fit's intervals")


def _serial(meat: Meat, spec: CovarianceSpec) -> tuple[Covariance, list[Note]]:
    """Newey–West for one series or within groups, or Driscoll–Kraay across them."""
    scores, across = row_scores(meat), spec.kind == "DK"
    periods = periods_of(meat.rows, scores.n, spec)
    count, unit = (periods.length, "period") if periods.panel else (meat.n, "row")
    usual = default_lags(count, periods.panel)
    if across and count < 2:
        raise BetahatError(f"DK errors need more than one period, and `{spec.time}` has one.")
    if (lags := usual if spec.lags is None else spec.lags) >= count:
        raise BetahatError(
            option("lags") + f" is {lags:,}, and must be below the {counted(count, unit)} used. "
            f"The default here is {usual}."
        )
    order = f"the order of {spec.time}" if spec.time else "the rows' order"
    description = f"{SERIAL[spec.kind]} ({spec.kind}), {counted(lags, 'lag')} in {order}"
    description += f" within {spec.group}" if spec.group and not across else ""
    root = square_root(newey_west(meat, scores, lags, periods) * meat.degrees.factor(spec.kind))
    df, few = meat.degrees.of_tests(count if across else None), across and count < _ENOUGH_PERIODS
    undefined = unmeasured(meat, root, spec.time if across else None)
    found = meat.covariance(spec.kind, description, root, df, undefined)
    if spec.adaptive and (blocks := long_blocks(meat, scores, lags, periods, few)) is not None:
        return _with_blocks(meat, found, blocks), []
    text = f"With only {count} periods, DK intervals tend to be too narrow."
    remedy = "Without " + option("lags") + ", they are widened to allow for that."
    return found, [Note("few_periods", text, remedy)] * few


def _with_blocks(meat: Meat, usual: Covariance, blocks: Indices) -> Covariance:
    positions, sizes = meat.rows.gather(Batch.positions), np.bincount(blocks)
    total = jackknife(meat, lambda batch: blocks[positions.searchsorted(batch.positions())], sizes)
    words = f"the jackknife of {len(sizes):,} blocks, for correlation beyond those lags"
    return widened_to(meat, usual, total * (1 - 1 / len(sizes)), len(sizes) - 1, words)


def _no_error(kind: str, which: str, spec: CovarianceSpec) -> Note:
    cause, remedy = "a row of leverage 1 (such as the only row of a level)", ""
    if unit := "cluster" if spec.clusters else "period" * (spec.kind == "DK"):
        cause = f"a single {unit} (such as the only treated one, or one with its own fixed effect)"
    else:
        remedy = "Merge or drop such levels."
    text = (
        f"There is no {kind} standard error for {which}: the estimate rests on {cause}, or on "
        "rows that are fitted exactly."
    )
    return Note("unmeasured_variance", text, remedy)
