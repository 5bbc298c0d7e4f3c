"""AR(1) errors, at even or uneven times."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from betahat.arrays import Array, Indices
from betahat.data.levels import spell
from betahat.data.summaries import Gathered
from betahat.design.time import in_steps, is_dated, times
from betahat.errors import BetahatError
from betahat.estimators.gls import class_sums
from betahat.estimators.gls.correlation import (
    BlockedMatrix,
    Correlation,
    CrossByLevel,
    Pass,
    SearchRange,
)
from betahat.estimators.gls.positions import RowPositions
from betahat.linalg.coded import mixed
from betahat.linalg.matrix import CrossProducts, Matrix, stack
from betahat.notes import Note, option
from betahat.wording import amount, number

_NOTABLE = 0.05  # a difference in correlation
_NEGLIGIBLE = 1e-4


class Autoregressive(Correlation):
    """Corr = ρ^|t − s| within a group, for times t and s in steps.

    A row is whitened to (mᵢ − φm₋)/√(1 − φ²), where m₋ is the row before it and φ = ρ^gap. That
    is exact for any gaps, because the process is Markov. A group's first row has an infinite gap.
    ρ may be negative only if the gaps are whole numbers, and some are odd.
    """

    def __init__(
        self, previous: Indices, gaps: Array, positions: RowPositions, time: str | None, step: str
    ) -> None:
        self._previous, self._time, self.step = previous, time, step if time else None
        self._skips_dropped = not time and bool(positions.whole.frame.row_counts.incomplete)
        self._needed_elsewhere = np.zeros(len(previous), bool)  # its next row is in another block
        for span in positions.spans.by_start.values():
            earlier = previous[span]
            self._needed_elsewhere[earlier[(earlier < span.start) | (earlier >= span.stop)]] = True
        self._place_in_shared = self._needed_elsewhere.cumsum() - 1
        self._gaps = np.unique(gaps)
        self._gap_of = np.searchsorted(self._gaps, gaps)
        self._counts = np.bincount(self._gap_of)
        finite, counts = self._gaps[:-1], self._counts[:-1]
        # The median gap between neighbours.
        self._usual_gap = float(finite[np.searchsorted(counts.cumsum(), counts.sum() / 2)])
        self._odd = np.append(finite % 2 == 1, False)
        self._signed = bool((finite % 1 == 0).all() and self._odd.any())
        if self._signed:  # ρ = tanh u
            reach = math.log(self._usual_gap) / 2
            half = np.arange(0.1, reach + 3, 0.5)
            self.range = SearchRange(np.concatenate([-half[::-1], half]), -reach - 11, reach + 11)
        else:  # ρ^(usual gap) = exp(−exp(−u))
            self.range = SearchRange(np.arange(-2, 6, dtype=float), -math.inf, 21)

    def _log_rho(self, u: float) -> float:
        """log|ρ|, with all its digits when ρ is nearly 1."""
        if not self._signed:
            return -math.exp(min(-u, 500)) / self._usual_gap
        return -2 * math.atanh(near) if (near := math.exp(-2 * abs(u))) < 1 else -math.inf

    def rho(self, u: float) -> float:
        return math.tanh(u) if self._signed else math.exp(self._log_rho(u))

    def _by_gap(self, u: float, which: Indices | slice = slice(None)) -> tuple[Array, Array]:
        """φ and 1 − φ² for each gap."""
        logs = self._log_rho(u) * self._gaps[which]
        phi = np.exp(logs)
        if self._signed and u < 0:
            phi[self._odd[which]] *= -1
        return phi, -np.expm1(2 * logs)

    def share(self, total: Pass) -> Matrix | None:
        """The rows that come before one of another block: few, if the table is sorted."""
        if not self._needed_elsewhere.any():
            return None
        return stack(
            total(lambda m, span: Gathered([m.take(np.flatnonzero(self._needed_elsewhere[span]))]))
        )

    def _before(self, matrix: Matrix, span: slice, shared: Matrix | None) -> Matrix:
        """m₋ for each row of a block."""
        places = self._previous[span] - span.start
        outside = np.flatnonzero((places < 0) | (places >= matrix.n))
        if shared is not None and outside.size:
            borrowed = shared.take(self._place_in_shared[self._previous[span][outside]])
            places[outside] = matrix.n + np.arange(borrowed.n)
            matrix = stack([matrix, borrowed])
        return matrix.take(places)

    def whiten(self, matrix: Matrix, span: slice, shared: Matrix | None, u: float) -> Matrix:
        gap = self._gap_of[span]
        # When nearly every gap differs, a block works out only its own.
        few = len(self._gaps) <= len(gap)
        phi, innovation = self._by_gap(u, slice(None) if few else gap)
        own = innovation**-0.5
        at = gap if few else slice(None)
        return mixed(matrix, own[at], self._before(matrix, span, shared), (-phi * own)[at])

    def log_det(self, u: float) -> float:
        return float(self._counts @ np.log(-np.expm1(2 * self._log_rho(u) * self._gaps)))

    def sufficient(
        self, blocked: BlockedMatrix, levels: Indices, count: int
    ) -> CrossByLevel | None:
        """From sums of mmᵀ, m₋m₋ᵀ and ddᵀ, with d = m − m₋, by gap and pair of levels.

        Using d in place of the lagged products keeps the digits when ρ is nearly 1.
        """
        (gap, level, earlier), classes = class_sums.classify(
            (self._gap_of, levels, levels[self._previous]), (len(self._gaps), count, count)
        )
        if not class_sums.worthwhile(3 * len(gap), blocked.size, blocked.width):
            return None

        def measure(matrix: Matrix, span: slice) -> list[CrossProducts]:
            before = self._before(matrix, span, blocked.shared)
            sums = []
            for rows in class_sums.members(classes[span], len(gap)):
                own, previous = matrix.take(rows), before.take(rows)
                sums += [own.cross(), previous.cross(), mixed(own, 1.0, previous, -1.0).cross()]
            return sums

        sums = class_sums.stacked(blocked.total(measure))

        def cross(u: float, by: Array) -> Array:
            phi, innovation = self._by_gap(u)
            a, b = by[level], by[earlier] * phi[gap]
            weights = np.array([a * (a - b), b * (b - a), a * b]) / innovation[gap]
            return np.asarray(weights.T.ravel() @ sums)

        return cross

    def crosses(self, clusters: Indices) -> bool:
        return bool((clusters[self._previous] != clusters).any())

    def notes(self, u: float) -> Iterator[Note]:
        phi = self._by_gap(u)[0]
        if self._skips_dropped:
            yield Note(
                "gap_ignored",
                "The rows on either side of a dropped one are taken as neighbours.",
                "Give " + option("time") + " to keep the gap.",
            )
        usual = float(phi[np.searchsorted(self._gaps, self._usual_gap)])
        if abs(usual - self.rho(u)) > _NOTABLE:
            yield Note(
                "usual_gap",
                f"ρ is for times that are {self.step} apart. At the usual gap in `{self._time}`, "
                f"which is {amount(self._usual_gap)} times that, the correlation is "
                f"{number(usual, 3)}.",
            )
        if not self._signed and phi[0] < _NEGLIGIBLE:
            yield Note(
                "correlation_at_zero",
                f"ρ is estimated at about 0, and cannot be negative because `{self._time}` does "
                "not move in whole steps.",
                "To allow that, number the times 1, 2, 3 and so on.",
            )


def autoregressive(positions: RowPositions, group: str | None, time: str | None) -> Autoregressive:
    """Link each row to the one before it in its group."""
    rows, batch, codes = positions.rows, positions.whole, positions.groups(group)
    if time:
        moments, kind = times(batch, time), rows.design.kinds[time]
        counts, step, *_ = in_steps(moments, is_dated(batch, time, kind), codes)
    else:
        counts, step = _places_in_group(codes), ""
    order = np.arange(batch.n)
    changes = np.diff(codes)
    if ((changes < 0) | ((changes == 0) & (counts[1:] < counts[:-1]))).any():
        order = np.lexsort((counts, codes))
    follows = np.flatnonzero(np.diff(codes[order]) == 0)
    earlier, later = order[follows], order[follows + 1]
    previous, gaps = np.arange(batch.n), np.full(batch.n, np.inf)
    previous[later], gaps[later] = earlier, counts[later] - counts[earlier]
    if not gaps.all():
        row = int(gaps.argmin())
        first, second = batch.positions()[[previous[row], row]] + 1
        within = f" where `{group}` is {rows.groups[group].labels[codes[row]]}" if group else ""
        remedy = "Average or remove repeats" if group else "Name the series with " + option("group")
        moment = "the same" if kind == "text" else spell(moments[row].item(), kind)
        raise BetahatError(
            f"`{time}` is {moment} in both row {first} and row {second}{within}, and AR(1) allows "
            "one row at a time. " + remedy + "."
        )
    return Autoregressive(previous, gaps, positions, time, step)


def _places_in_group(groups: Indices) -> Array:
    """Numbers that go up by 1 through each group. A row that was dropped leaves no gap."""
    places = np.empty(len(groups))
    places[np.argsort(groups, kind="stable")] = np.arange(len(groups))
    return places
