"""How much each row moves the fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from betahat.arrays import Array, Indices
from betahat.data.source import as_names
from betahat.data.write import PathLike, check_not_input, collect, written_note
from betahat.design.batch import Batch
from betahat.design.demeaning import demeaning_of
from betahat.diagnostics.deletion import LARGE_COOKS_D, Deletion, InfluenceMeasures
from betahat.display import Section
from betahat.errors import BetahatError
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit, check_fit
from betahat.linalg.matrix import Matrix
from betahat.notes import Note, command, option
from betahat.results import Titled
from betahat.wording import counted, listing

_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Influence(Titled):
    """A row for each row of the input: `leverage, std_resid, student_resid, cooks_d, dffits`.

    Attributes:
        largest: The rows with the largest Cook's distances, numbered from 1. These are printed.
        fit: The fit that was measured.
    """

    largest: pl.DataFrame
    fit: Fit = field(repr=False)

    @cached_property
    def dfbetas(self) -> Array:
        """Rows × coefficients: how many standard errors each row adds to each coefficient."""
        deletion, rows = Deletion(self.fit), self.fit.require_rows("`dfbetas`")
        rows.source.require_memory("`dfbetas` as an array")
        changes = _Dfbetas(self.fit)
        return rows.per_row(lambda batch: changes(x := batch.whitened(), deletion(batch, x))).T

    def sections(self) -> Iterator[Section]:
        yield self.title
        yield self.largest


class _Dfbetas:
    """DFBETAS: (XᵀX)⁻¹x·d/(1 − h), over s₍ᵢ₎ and the root of the diagonal of (XᵀX)⁻¹."""

    def __init__(self, fit: Fit) -> None:
        loadings, self._kept = fit.coefficients.loadings[fit.listed], fit.solution.kept[fit.listed]
        lengths = np.where(self._kept, np.linalg.norm(loadings, axis=1), 1)
        self._directions = fit.solution.basis @ (loadings.T / lengths)

    def __call__(self, whitened: Matrix, measures: InfluenceMeasures) -> Array:
        changes = whitened.dot(self._directions)
        with np.errstate(invalid="ignore"):
            changes *= measures.dffits / np.sqrt(np.where(measures.leverage, measures.leverage, 1))
        changes[~self._kept] = np.nan
        return changes


def influence(
    fit: Fit,
    *,
    keep: str | Sequence[str] | None = None,
    dfbetas: bool = False,
    output: PathLike | None = None,
) -> Influence:
    """Each row's leverage, residual and pull on the fit, as R's `influence.measures`.

    The measures are in units of the classical standard errors, whatever the fit's covariance. A row
    of leverage 1 has NaN for the others. A generalised linear model's residuals are of deviance.

    Args:
        fit: A fit by least squares or `glm`, or by GLS without correlation.
        keep: Columns of the data to carry along, such as an ID.
        dfbetas: Whether the table also gets a column `dfbetas[name]` for each coefficient.
        output: A CSV, TSV, Parquet or Arrow file to stream the rows to.
    """
    check_fit(fit, "influence")
    require(fit.deviance_tests or fit.least_squares, "`influence`")
    rows = fit.require_rows("`influence`")
    if fit.dependence.modelled:
        raise BetahatError(
            "`influence` leaves out one row at a time, and this fit's rows are correlated. "
            "Use it on the "
            + command("lm")
            + " fit, or refit without a group by "
            + option("subset")
            + "."
        )
    if demeaning := demeaning_of(rows):
        demeaning.require_exact("`influence`", "Absorb fewer effects, or use `check`.")
    rows = rows.once().reading(keep=as_names(keep))
    if output is not None:
        check_not_input(output, rows.source.files)
    deletion, changes = Deletion(fit), _Dfbetas(fit) if dfbetas else None
    label = ".row" if "row" in as_names(keep) else "row"

    def part(batch: Batch) -> tuple[pl.DataFrame, pl.DataFrame, list[int]]:
        whitened = batch.whitened()
        measures = deletion(batch, whitened)
        columns = measures._asdict()
        if changes:
            names = (f"dfbetas[{name}]" for name in fit.design.names[fit.listed])
            columns |= zip(names, changes(whitened, measures), strict=True)
        table, positions = batch.table(columns), batch.positions()
        worst = positions[_largest(measures.cooks_d)]
        places = pl.Series((worst - batch.block.start).astype(np.uint32))  # spares Polars a cast
        shown = table[places].insert_column(0, pl.Series(label, worst + 1))
        return table, shown, (positions[measures.leverage == 1] + 1).tolist()

    candidates: list[pl.DataFrame] = []
    pinned: list[int] = []

    def tables() -> Iterator[pl.DataFrame]:
        for table, shown, alone in rows.map(part):
            candidates.append(shown)
            pinned.extend(alone)
            yield table

    table, largest = collect(tables(), output), pl.concat(candidates)
    largest = largest[_largest(largest["cooks_d"].to_numpy())]
    title = f"Influence on {fit.design.response}: the {len(largest)} largest Cook's distances"
    title += f" among {counted(fit.n, 'row')}"
    notes = (*_notes(fit, largest, pinned), *written_note(output))
    return Influence(title, table, notes, largest, fit)


def _largest(values: Array) -> Indices:
    """The places of the few largest values, from the largest down. NaN comes last."""
    places = np.arange(len(values))
    if len(values) > _SHOWN:
        places = np.sort(np.argpartition(-values, _SHOWN)[:_SHOWN])
    return places[np.argsort(-values[places], kind="stable")]


def _notes(fit: Fit, largest: pl.DataFrame, pinned: list[int]) -> Iterator[Note]:
    if fit.perfect or not fit.df_resid:
        text = "The fit is perfect, so the residuals have no scale and only leverage is defined."
        yield Note("perfect", text)
        return
    if strong := largest[:, 0].filter(largest["cooks_d"].to_numpy() > LARGE_COOKS_D).to_list():
        yield Note(
            "influential",
            f"Cook's distance is above {LARGE_COOKS_D:g} in {_rows(strong)}.",
            "Check the values there, and whether your conclusions hold in a refit without them by "
            + option("subset")
            + ".",
        )
    if pinned:
        yield Note(
            "leverage_one",
            f"Leverage is 1 in {_rows(pinned)}: the fit passes through such a row whatever its "
            "response, as it does for the only row of a level. Its other measures are NaN.",
        )


def _rows(numbers: list[int]) -> str:
    return f"row{'s' if len(numbers) > 1 else ''} {listing(map(str, numbers), quote='', most=6)}"
