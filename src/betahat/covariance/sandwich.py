"""A fit's covariance. In the orthonormal basis a sandwich's bread is I, which leaves its meat."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.covariance.absorbed import absorbs_clusters
from betahat.covariance.clustered import few_clusters, twin_clusters, two_way, without_negative_part
from betahat.covariance.concentration import ENOUGH_DF, Concentration, cr2_is_affordable
from betahat.covariance.covariance import Covariance, SmallSample
from betahat.covariance.cr2 import bias_reduced
from betahat.covariance.jackknife import cluster_jackknife, jackknife
from betahat.covariance.meat import Meat, square_root
from betahat.covariance.products import ScoreProducts, cluster_codes, leverage_factors
from betahat.covariance.scores import Scores
from betahat.covariance.serial import default_lags, long_blocks, newey_west, periods_of, row_scores
from betahat.covariance.spec import SERIAL, CovarianceSpec
from betahat.covariance.unmeasured import unmeasured
from betahat.covariance.widened import at_least
from betahat.design.batch import Batch
from betahat.design.demeaning import absorbed_leverage, demeaning_of
from betahat.design.rows import Rows
from betahat.errors import BetahatError, warn
from betahat.linalg.lengths import RowLengths
from betahat.notes import Advice, Note, option
from betahat.wording import counted, listing

CLIPPED = Note(
    "clipped_covariance",
    "The two-way clustered covariance had negative eigenvalues, which were set to zero. That "
    "happens with few clusters, or with fixed effects for them, and makes joint tests unreliable.",
)
_NO_VARIATION = Note(
    "no_variation_between_clusters",
    "There are no standard errors: the model fits each cluster's own mean, which leaves no "
    "variation between clusters to measure.",
    "Cluster by something other than the groups compared, or use " + option("cov", "HC3") + ".",
)
_ENOUGH_PERIODS = 50
_VANISHING = 1e-9
_VERY_FEW_DF = 12
# A cluster dominates if it has this share of the rows, and this many times the mean size.
_DOMINANT_SHARE, _DOMINANT_SIZE = 0.15, 3
# With this many rows for each coefficient, HC3 holds for overdispersed counts.
_AMPLE_ROWS = 100


def estimate_covariance(spec: CovarianceSpec, scores: Scores) -> tuple[Covariance, list[Note]]:
    """The covariance of the estimates, and notes on it."""
    scores = scores._replace(clusters=spec.clusters)
    rows, solution, degrees = scores.rows, scores.solution, scores.degrees
    notes = [note for name in spec.clusters for note in _check_clusters(rows, name)]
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
            notes += cautions
        elif not spec.clusters:
            covariance = _heteroskedastic(meat, spec.kind, exact=not spec.adaptive)
            if spec.adaptive and meat.n < _AMPLE_ROWS * solution.rank:
                covariance = _with_common_dispersion(meat, covariance)
        elif spec.kind == "CR2":
            covariance = _bias_reduced(meat, spec.clusters[0])
        else:
            covariance, cautions = _clustered(meat, spec)
            if isinstance(covariance, SmallSample):
                covariance = _with_dominant_cluster(meat, covariance, spec.clusters[0])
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
        notes.append(_no_error(covariance.name, _columns(meat, lost), spec))
    return covariance, notes


def _check_clusters(rows: Rows, name: str) -> Iterator[Note]:
    levels = rows.groups[name]
    if len(levels) < 2:
        raise BetahatError(
            f"`{name}` is {levels.labels[0]!r} in every row used, and clustered errors need more "
            "than one cluster. Cluster by another column, or use " + option("cov", "HC3") + "."
        )
    for note in twin_clusters(name, levels):
        warn(note)
        yield note


def _sandwich(
    meat: Meat, kind: str, description: str, root: Array, df: float, undefined: Array | None
) -> Covariance:
    """The covariance whose meat, with any small-sample factor, has this square `root`."""
    undefined = undefined if undefined is not None and undefined.size else None
    return Covariance(kind, description, df, 1.0, meat.unit * root, undefined)


def _heteroskedastic(meat: Meat, kind: str, exact: bool) -> Covariance:
    """Σωᵢqᵢqᵢᵀ, where ω is e², e²·n/(n − k), e²/(1 − h) or e²/(1 − h)², for leverage h."""
    basis = meat.solution.basis
    leverage = RowLengths(basis, meat.rows.design.dense_at) if kind in ("HC2", "HC3") else None
    if leverage and exact and (demeaning := demeaning_of(meat.rows)):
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
    return _sandwich(meat, kind, description, root, meat.degrees.of_tests(), unmeasured(meat, root))


def _with_common_dispersion(meat: Meat, usual: Covariance) -> Covariance:
    """A sandwich of few, skewed counts is often too small, and a pooled dispersion is steadier."""
    solution = meat.solution
    total = np.eye(solution.rank) * meat.n / meat.degrees.residual
    return _widened(meat, usual, total, usual.df, "a quasi-likelihood fit's intervals")


def _with_dominant_cluster(meat: Meat, usual: Covariance, name: str) -> Covariance:
    """Satterthwaite's df take the rows as uncorrelated, and so overrate a very large cluster."""
    sizes = meat.rows.groups[name].counts
    if sizes.max() < max(_DOMINANT_SHARE * sizes.sum(), _DOMINANT_SIZE * sizes.mean()):
        return usual
    words = f"the jackknife, as one cluster has {sizes.max() / sizes.sum():.0%} of the rows"
    return _widened(meat, usual, cluster_jackknife(meat, name), usual.df, words)


def _widened(meat: Meat, usual: Covariance, total: Array, df: float, words: str) -> Covariance:
    """With intervals at least as wide as those of the meat `total`, which has these `df`."""
    safer = Covariance(usual.name, words, df, 1.0, meat.unit * square_root(total))
    usual = replace(usual, df=min(usual.df, meat.degrees.residual))  # no longer z tests
    return at_least(usual, safer, meat.solution.loadings[meat.solution.kept])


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
    found = _sandwich(meat, spec.kind, description, root, df, undefined)
    if spec.adaptive and (blocks := long_blocks(meat, scores, lags, periods, few)) is not None:
        return _with_blocks(meat, found, blocks), []
    text = f"With only {count} periods, DK intervals tend to be too narrow."
    remedy = "Without " + option("lags") + ", they are widened to allow for that."
    return found, [Note("few_periods", text, remedy)] * few


def _with_blocks(meat: Meat, usual: Covariance, blocks: Indices) -> Covariance:
    positions, sizes = meat.rows.gather(Batch.positions), np.bincount(blocks)
    total = jackknife(meat, lambda batch: blocks[positions.searchsorted(batch.positions())], sizes)
    words = f"the jackknife of {len(sizes):,} blocks, for correlation beyond those lags"
    return _widened(meat, usual, total * (1 - 1 / len(sizes)), len(sizes) - 1, words)


def _clustered(meat: Meat, spec: CovarianceSpec) -> tuple[Covariance, list[Note]]:
    """CR1, or by default CR2 if few clusters carry a coefficient."""
    if len(spec.clusters) == 2:
        return _two_way(meat, spec.clusters, spec.adaptive)
    (name,), rows = spec.clusters, meat.rows
    count, remedy = len(rows.groups[name]), option("cov", "CR2") + " corrects for that."
    if spec.adaptive and count <= ENOUGH_DF and cr2_is_affordable(meat, name, meat.solution.rank):
        return _because(_bias_reduced(meat, name), "the clusters are few"), []

    def measure(batch: Batch) -> ScoreProducts:
        return ScoreProducts(*meat.scores(batch), cluster_codes(rows, batch, name))

    products = rows.reduce(measure)
    root = meat.root_in_basis(products.total(meat.steady) * meat.degrees.factor("CR1", count))
    description, df = _in_words(rows, spec.clusters, "CR1"), meat.degrees.of_tests(count)
    usual = _sandwich(meat, "CR1", description, root, df, unmeasured(meat, root, name))
    if not spec.adaptive:
        return usual, few_clusters(count - 1, remedy)
    measured, concentration = meat.measured(usual), Concentration.of(meat, products.sums())
    if count > ENOUGH_DF and not concentration.doubtful(measured):
        return usual, []
    if cr2_is_affordable(meat, name, int(measured.sum())):
        small = _bias_reduced(meat, name, usual)
        few = measured & (small.df_each(meat.solution.loadings) < ENOUGH_DF)
        carried = _columns(meat, few, quote="", most=3)
        reason = f"few clusters are informative about {carried}"
        return _because(small, reason) if few.any() else usual, []
    if not (few := measured & (concentration.fewer_than(ENOUGH_DF) | (count <= ENOUGH_DF))).any():
        return usual, []
    remedy += " It is not the default for a model this large."
    if (effects := meat.with_effects(name)) and not effects.affordable:
        remedy = Advice("Too many levels are absorbed for CR2. Use the wild `bootstrap`.")
    note = _carried_by_few(meat, few, remedy)
    warn(note)
    return usual, [note]


def _carried_by_few(meat: Meat, few: Mask, remedy: str) -> Note:
    text = (
        f"Few clusters are informative about {_columns(meat, few)}, so those intervals tend to be "
        "too narrow."
    )
    return Note("few_clusters", text, remedy)


def _because(covariance: Covariance, reason: str) -> Covariance:
    return replace(covariance, description=f"{covariance.description}, because {reason}")


def _bias_reduced(meat: Meat, name: str, usual: Covariance | None = None) -> SmallSample:
    """CR2. The `usual` covariance, if it is known, has the same undefined directions."""
    total, variability = bias_reduced(meat, name)
    description = _in_words(meat.rows, (name,), "CR2") + ", with Satterthwaite df"
    root, df = square_root(total), len(meat.rows.groups[name]) - 1
    undefined = usual.undefined if usual else unmeasured(meat, root, name)
    plain = _sandwich(meat, "CR2", description, root, df, undefined)
    return SmallSample(
        "CR2", description, df, 1.0, plain.root, plain.undefined, variability=variability
    )


def _two_way(meat: Meat, names: tuple[str, ...], adaptive: bool) -> tuple[Covariance, list[Note]]:
    (first, second, both), sums = two_way(meat, names)
    total, solution, notes = first + second - both, meat.solution, []
    # An intercept that has no variance must not pass for a negative eigenvalue.
    first_free = int(any(absorbs_clusters(meat.rows, name) for name in names))
    total[:first_free], total[:, :first_free], free = 0, 0, np.s_[first_free:, first_free:]
    loadings = solution.loadings[solution.kept][free]
    if len(loadings) and (clipped := without_negative_part(total[free], loadings)) is not None:
        total[free], notes = clipped, [CLIPPED]
    pairs = zip((first, second), names, strict=True)
    undefined = np.hstack([unmeasured(meat, square_root(each), name) for each, name in pairs])
    fewest = min(len(meat.rows.groups[name]) for name in names)
    description, df = _in_words(meat.rows, names, "CR1"), meat.degrees.of_tests(fewest)
    covariance = _sandwich(meat, "CR1", description, square_root(total), df, undefined)
    for name, each in zip(names, sums, strict=True):
        few = Concentration.of(meat, each).fewer_than(_VERY_FEW_DF) & meat.measured(covariance)
        if each.n > ENOUGH_DF and few.any():
            remedy = "Compare them with those of " + option("cluster", name) + " alone."
            notes.append(_carried_by_few(meat, few, remedy))
    if not adaptive or fewest > ENOUGH_DF:
        return covariance, [*notes, *few_clusters(fewest - 1)]
    # The two-way jackknife of MacKinnon, Nielsen and Webb (2024).
    total = cluster_jackknife(meat, names[0]) + cluster_jackknife(meat, names[1]) - both
    words = "the two-way jackknife, as the clusters are few"
    return _widened(meat, replace(covariance, df=fewest - 1), total, fewest - 1, words), notes


def _in_words(rows: Rows, names: tuple[str, ...], kind: str) -> str:
    counts = " and ".join(f"{len(rows.groups[name]):,}" for name in names)
    return f"clustered by {' and '.join(names)} ({kind}, {counts} clusters)"


def _columns(meat: Meat, which: Mask, quote: str = "`", most: int = 6) -> str:
    return listing(compress(meat.rows.design.names, which), quote=quote, most=most)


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
