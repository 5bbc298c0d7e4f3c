"""Errors clustered by one column, by CR1 or CR2, and the notes on any clusters."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from betahat.arrays import Mask
from betahat.covariance.concentration import ENOUGH_DF, Concentration, cr2_is_affordable
from betahat.covariance.covariance import Covariance, SmallSample
from betahat.covariance.cr2 import bias_reduced
from betahat.covariance.jackknife import cluster_jackknife
from betahat.covariance.meat import Meat
from betahat.covariance.products import ScoreProducts, cluster_codes
from betahat.covariance.spec import CovarianceSpec
from betahat.covariance.unmeasured import unmeasured
from betahat.covariance.widened import widened_to
from betahat.data.levels import Levels, case_twins
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.errors import BetahatError, warn
from betahat.linalg.roots import square_root
from betahat.notes import Advice, Note, option
from betahat.wording import listing

_FEW_CLUSTERS = 20
# A cluster dominates if it has this share of the rows, and this many times the mean size.
_DOMINANT_SHARE, _DOMINANT_SIZE = 0.15, 3


def one_way(meat: Meat, spec: CovarianceSpec) -> tuple[Covariance, list[Note]]:
    """CR1 or CR2. The default is CR2 if few clusters carry a coefficient, and otherwise CR1."""
    (name,), rows = spec.clusters, meat.rows
    count, remedy = len(rows.groups[name]), option("cov", "CR2") + " corrects for that."
    if spec.kind == "CR2":
        return _bias_reduced(meat, name), []
    if spec.adaptive and count <= ENOUGH_DF and cr2_is_affordable(meat, name, meat.solution.rank):
        return _by_default(meat, name, _bias_reduced(meat, name), "the clusters are few"), []

    def measure(batch: Batch) -> ScoreProducts:
        return ScoreProducts(*meat.scores(batch), cluster_codes(rows, batch, name))

    products = rows.reduce(measure)
    root = meat.root_in_basis(products.total(meat.steady) * meat.degrees.factor("CR1", count))
    description, df = in_words(rows, spec.clusters, "CR1"), meat.degrees.of_tests(count)
    usual = meat.covariance("CR1", description, root, df, unmeasured(meat, root, name))
    if not spec.adaptive:
        return usual, few_clusters(count - 1, remedy)
    measured, concentration = meat.measured(usual), Concentration.of(meat, products.sums())
    if count > ENOUGH_DF and not concentration.doubtful(measured):
        return usual, []
    if cr2_is_affordable(meat, name, int(measured.sum())):
        small = _bias_reduced(meat, name, usual)
        few = measured & (small.df_each(meat.solution.loadings) < ENOUGH_DF)
        carried = meat.named(few, quote="", most=3)
        reason = f"few clusters are informative about {carried}"
        return _by_default(meat, name, small, reason) if few.any() else usual, []
    if not (few := measured & (concentration.fewer_than(ENOUGH_DF) | (count <= ENOUGH_DF))).any():
        return usual, []
    remedy += " It is not the default for a model this large."
    if (effects := meat.with_effects(name)) and not effects.affordable:
        remedy = Advice("Too many levels are absorbed for CR2. Use the wild `bootstrap`.")
    note = carried_by_few(meat, few, remedy)
    warn(note)
    return usual, [note]


def carried_by_few(meat: Meat, few: Mask, remedy: str) -> Note:
    """The note that few clusters carry these coefficients."""
    text = (
        f"Few clusters are informative about {meat.named(few)}, so those intervals tend to be "
        "too narrow."
    )
    return Note("few_clusters", text, remedy)


def _bias_reduced(meat: Meat, name: str, usual: Covariance | None = None) -> SmallSample:
    """CR2. The `usual` covariance, if it is known, has the same undefined directions."""
    total, variability = bias_reduced(meat, name)
    description = in_words(meat.rows, (name,), "CR2") + ", with Satterthwaite df"
    root, df = square_root(total), len(meat.rows.groups[name]) - 1
    undefined = usual.undefined if usual else unmeasured(meat, root, name)
    plain = meat.covariance("CR2", description, root, df, undefined)
    return SmallSample(
        "CR2", description, df, 1.0, plain.root, plain.undefined, variability=variability
    )


def _by_default(meat: Meat, name: str, cr2: Covariance, reason: str) -> Covariance:
    """CR2 with the `reason` for choosing it, and widened if one cluster dominates.

    Satterthwaite's df take the rows as uncorrelated, and so overrate a very large cluster.
    """
    usual = replace(cr2, description=f"{cr2.description}, because {reason}")
    sizes = meat.rows.groups[name].counts
    if sizes.max() < max(_DOMINANT_SHARE * sizes.sum(), _DOMINANT_SIZE * sizes.mean()):
        return usual
    words = f"the jackknife, as one cluster has {sizes.max() / sizes.sum():.0%} of the rows"
    return widened_to(meat, usual, cluster_jackknife(meat, name), usual.df, words)


def in_words(rows: Rows, names: tuple[str, ...], kind: str) -> str:
    """The description of errors that are clustered by these columns."""
    counts = " and ".join(f"{len(rows.groups[name]):,}" for name in names)
    return f"clustered by {' and '.join(names)} ({kind}, {counts} clusters)"


def check_clusters(rows: Rows, name: str) -> Iterator[Note]:
    """Refuse a single cluster, and warn of any that are spelled in two ways."""
    levels = rows.groups[name]
    if len(levels) < 2:
        raise BetahatError(
            f"`{name}` is {levels.labels[0]!r} in every row used, and clustered errors need more "
            "than one cluster. Cluster by another column, or use " + option("cov", "HC3") + "."
        )
    for note in twin_clusters(name, levels):
        warn(note)
        yield note


def few_clusters(df: float, remedy: str = "") -> list[Note]:
    """A note, if errors on these G − 1 degrees of freedom come from few clusters."""
    if df + 1 >= _FEW_CLUSTERS:
        return []
    text = f"With only {df + 1:.0f} clusters, these intervals tend to be too narrow."
    return [Note("few_clusters", text, remedy)]


def twin_clusters(name: str, levels: Levels) -> list[Note]:
    """A warning if some clusters look like one, spelled in two ways."""
    if not (twins := case_twins(levels)):
        return []
    text = (
        f"The clusters {listing(map(repr, twins), quote='')} of `{name}` differ only in "
        "letter case, and are counted as different clusters."
    )
    return [Note("twin_clusters", text, "If they are the same, spell them alike.")]
