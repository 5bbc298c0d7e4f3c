"""Which rows of a block a model uses, and its variables' values on them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices, Mask
from betahat.data.block import Block, Labels, is_missing
from betahat.design.weights import PRECISION, WeightType, is_count
from betahat.errors import BetahatError
from betahat.formula import functions
from betahat.formula.evaluate import Learned, evaluate, evaluate_numbers
from betahat.formula.lags import inputs
from betahat.formula.syntax import Node
from betahat.notes import Note, option
from betahat.wording import counted, listing


class RowCounts(NamedTuple):
    """Rows used, and rows dropped by reason. The counts add over blocks.

    A row with a frequency weight counts that many times.

    Attributes:
        missing: For each column, the dropped rows in which it had no value.
        log_weights: Σ log wᵢ, for the likelihood.
        weight: Σ wᵢ.
        fractional, light: The weights that are not whole numbers, and those below 1.
    """

    used: int = 0
    outside: int = 0
    weightless: int = 0
    incomplete: int = 0
    missing: Counter[str] = Counter()  # noqa: RUF012
    log_weights: float = 0.0
    weight: float = 0.0
    fractional: int = 0
    light: int = 0

    def __add__(self, other: Any) -> RowCounts:  # type: ignore[override]
        return RowCounts(*(a + b for a, b in zip(self, other, strict=True)))

    def missing_by_column(self) -> str:
        # Ties go by name, since the order in which gaps are met depends on the blocks.
        ranked = sorted(self.missing.items(), key=lambda item: (-item[1], item[0]))
        return listing((f"`{name}` ({count:,})" for name, count in ranked), quote="")

    def notes(self) -> list[Note]:
        notes = []
        if self.incomplete:
            text = (
                f"Dropped {self.incomplete:,} of {counted(self.used + self.incomplete, 'row')} "
                f"for missing values in {self.missing_by_column()}."
            )
            notes.append(Note("missing_values", text))
        if self.weightless:
            notes.append(
                Note("zero_weights", f"Left out {counted(self.weightless, 'row')} of weight zero.")
            )
        return notes

    def check_some_used(self) -> None:
        if self.used:
            return
        if self.incomplete:
            raise BetahatError(
                f"No rows are left: every one has a missing value, in {self.missing_by_column()}. "
                "Leave out the columns that are mostly missing."
            )
        if self.weightless:
            raise BetahatError("No rows are left: every weight is zero. Check the weights.")
        if self.outside:
            raise BetahatError("No rows meet the `subset` condition. Check its values' spelling.")
        raise BetahatError("The table has no rows. Give data with at least one.")


class Frame(NamedTuple):
    """The rows of a block that are used.

    Attributes:
        used: Their places in the block; None if all are used.
        values: Each variable's numbers or labels on them, by the variable's code.
        copies: How many rows each stands for, unless it is one. The `weights` include these.
        dropped: The places of rows that are not used, if they are still among the `values`.
    """

    used: Indices | None
    values: dict[str, Any]
    weights: Array | None
    row_counts: RowCounts
    copies: Array | None = None
    dropped: Indices | None = None

    def take(self, rows: Indices) -> Frame:
        """Some of the used rows."""
        values = {code: _take(value, rows) for code, value in self.values.items()}
        weights, copies = (None if x is None else x[rows] for x in (self.weights, self.copies))
        used = rows if self.used is None else self.used[rows]
        return Frame(used, values, weights, RowCounts(len(rows)), copies)

    def offset(self, offsets: Sequence[Node]) -> Any:
        """The sum of a formula's offsets on these rows, or the number 0 if it has none."""
        return sum(self.values[node.code] for node in offsets)


class FrameSpec(NamedTuple):
    """What a model reads from each row. A row that lacks any of it is dropped.

    Attributes:
        numeric: The variables that give one number a row.
        others: Those that give labels or several columns, and columns such as a cluster's ID.
        observed: Whether the rows have a response. It is then the first of `numeric`.
        frequencies: Frequency weights, by which the source repeats its rows.
        counted: Whether the source has each row once instead, to be weighted by its frequency.
        filters: Further conditions, as `subset` is, that the estimator has found.
        finite: Whether `numeric` must be finite. If not, any value passes into [X y] as it is.
        compacted: Whether a frame must hold the used rows alone. See `Rows.zero_filled`.
    """

    numeric: tuple[Node, ...]
    others: tuple[Node, ...]
    weights: Node | None
    subset: Node | None
    learned: Learned
    observed: bool = True
    weight_type: WeightType = PRECISION
    frequencies: Node | None = None
    counted: bool = False
    finite: bool = True
    filters: tuple[Callable[[Block], Mask], ...] = ()
    compacted: bool = True

    @property
    def nodes(self) -> list[Node]:
        return [*self.numeric, *self.others, *self._weighting, *filter(None, [self.subset])]

    @property
    def _weighting(self) -> list[Node]:
        return [node for node in (self.weights, self.frequencies) if node]

    def frame(self, block: Block) -> Frame:
        """The used rows."""
        values: dict[str, Any] = {
            node.code: evaluate(node, block, self.learned) for node in self.others
        }
        weights = self._weighting
        for node in (*self.numeric, *weights):
            values[node.code] = evaluate_numbers(node, block, self.learned)
        known = {id(column) for column in block.finite}
        suspects = [
            node
            for node in (*(self.numeric if self.finite else ()), *self.others, *weights)
            if id(value := values[node.code]) not in known and not _complete(value)
        ]
        if not (suspects or weights or self.subset or self.filters):
            return Frame(None, values, None, RowCounts(block.size))
        keep, row_counts = self._sift(block, values, suspects)
        if not self.compacted and row_counts.used > block.size / 2:
            return Frame(None, values, None, row_counts, dropped=np.flatnonzero(~keep))
        used = None if keep.all() else np.flatnonzero(keep)
        if used is not None:
            values = {code: _take(value, used) for code, value in values.items()}
        if self.frequencies and self.counted:
            copies = values[self.frequencies.code]
            w = copies * values[self.weights.code] if self.weights else copies
            return Frame(used, values, w, row_counts, copies)
        if self.weights is None:
            return Frame(used, values, None, row_counts)
        w = values[self.weights.code]
        row_counts = row_counts._replace(
            log_weights=float(np.log(w).sum()),
            weight=float(w.sum()),
            fractional=int(np.count_nonzero(w != np.floor(w))),
            light=int(np.count_nonzero(w < 1)),
        )
        return Frame(used, values, w, row_counts)

    def _sift(
        self, block: Block, values: Mapping[str, Any], suspects: list[Node]
    ) -> tuple[Mask, RowCounts]:
        """The rows to keep. A value that is not finite, and not merely missing, is an error."""
        keep, copies = np.ones(block.size, bool), None
        if self.frequencies and self.counted:
            given = values[self.frequencies.code]
            copies = np.where(is_count(given) & (given > 0), given, 1)

        def count(rows: Mask) -> int:
            return int(np.count_nonzero(rows) if copies is None else np.dot(copies, rows))

        total = count(keep)
        if self.subset:
            keep = condition(self.subset, evaluate_numbers(self.subset, block, self.learned))
        for passes in self.filters:
            keep = keep & passes(block)
        within = present = count(keep)
        for node in self._weighting:
            present = count(keep := keep & (values[node.code] != 0))
        unusable = {node: _unusable(values[node.code]) & keep for node in suspects}
        gaps: dict[str, Any] = {}
        for node, rows in unusable.items():
            for name in _read_by(node, block):
                gaps[name] = gaps.get(name, False) | (rows & is_missing(block.columns[name]))
        for rows in gaps.values():
            keep &= ~rows
        faults = [(node, rows & keep) for node, rows in unusable.items()]
        if self.weights:
            faults.append((self.weights, (values[self.weights.code] < 0) & keep))
        if self.frequencies:
            faults.append((self.frequencies, ~is_count(values[self.frequencies.code]) & keep))
        # The earliest row is named, wherever the blocks happen to end.
        if firsts := [(int(rows.argmax()), node) for node, rows in faults if rows.any()]:
            row, node = min(firsts, key=lambda first: first[0])
            raise _bad_value(node, values[node.code], block, row)
        used, missing = count(keep), +Counter({name: count(rows) for name, rows in gaps.items()})
        return keep, RowCounts(used, total - within, within - present, present - used, missing)


def _read_by(node: Node, block: Block) -> list[str]:
    """The block's columns that a node reads, lagged ones included."""
    return [lag.name if lag.name in block.columns else lag.column for lag in inputs(node)]


def frame_spec_for(
    variables: Sequence[Node], categorical: Callable[[Node], bool], **rest: Any
) -> FrameSpec:
    """Sort `variables` into those that give one number a row and the others."""
    numeric: list[Node] = []
    others: list[Node] = []
    for variable in variables:
        special = categorical(variable) or (variable.children and functions.basis_width(variable))
        (others if special else numeric).append(variable)
    return FrameSpec(tuple(numeric), tuple(others), **rest)


def _complete(value: Any) -> bool:
    if isinstance(value, Labels):
        return bool(value.codes.min(initial=0) >= 0)
    # One sweep, with no mask to build. An overflow only sends the column on to a closer look.
    return value.dtype.kind != "f" or math.isfinite(np.vdot(value, value))


def _take(value: Any, rows: Indices) -> Any:
    return value[rows] if isinstance(value, Labels) else value.take(rows, -1, mode="clip")


def _unusable(value: Any) -> Any:
    if isinstance(value, Labels):
        return is_missing(value)
    return ~np.isfinite(value) if value.ndim == 1 else ~np.isfinite(value).all(axis=0)


def condition(subset: Node, truth: Array) -> Mask:
    """The rows where a condition's values are true, rather than false or missing."""
    if ((truth != 0) & (truth != 1) & ~np.isnan(truth)).any():
        raise subset.span.error("`subset` must be true or false in each row, as age > 18 is.")
    return np.asarray(truth == 1)


def _bad_value(node: Node, value: Array | Labels, block: Block, row: int) -> BetahatError:
    """The error for a value that is not finite, or else for a weight that is not allowed."""
    if isinstance(value, Labels):
        return BetahatError(
            f"`{node.label}` has no interval for row {block.start + row + 1}. Widen the breaks, "
            "add include.lowest=TRUE, or leave such rows out with `subset`."
        )
    if np.isfinite(value[..., row]).all() and value[row] > 0:
        return BetahatError(
            f"The frequency `{node.label}` is {value[row]:.15g} in row {block.start + row + 1}, "
            "which is not a count of rows. For survey weights, use "
            + option("weight_type", "sampling")
            + "."
        )
    if np.isfinite(value[..., row]).all():
        return BetahatError(
            f"The weight `{node.label}` is negative in row {block.start + row + 1} "
            f"({value[row]:g}). Correct it, or use 0 to leave a row out."
        )
    state = "infinite" if np.isinf(value[..., row]).any() else "undefined"
    where = f"`{node.label}` is {state} in row {block.start + row + 1}"
    if node.form == "name":
        return BetahatError(f"{where}. Correct that value, or make it missing.")
    columns = {name: block.columns[name] for name in _read_by(node, block)}
    given = (f"`{k}` is {v[row]:g}" for k, v in columns.items() if not isinstance(v, Labels))
    logged = any(part.is_call("log", "log2", "log10") for part in node.walk())
    remedy = "A log needs positive values: use log1p for counts" if logged else "Change the term"
    return BetahatError(
        f"{where}, where {listing(given, quote='') or 'it is computed'}. "
        f"{remedy}, or leave such rows out with `subset`."
    )
