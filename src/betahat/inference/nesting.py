"""Whether one fit's columns lie in the span of another's, on the same rows."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.arrays import EPSILON, Array, Mask
from betahat.design.batch import Batch
from betahat.design.rows import Rows
from betahat.errors import BetahatError, without_warnings
from betahat.fit.fit import Fit
from betahat.formula import functions
from betahat.inference.plain import plain_solution
from betahat.linalg.factor import rounding_error
from betahat.linalg.matrix import Matrix
from betahat.notes import command

_SAME = 1e-10
# One row in n moves the cross-products by about 1/n, which is far more than this.
_SAME_SUMS = 1e-11
_MOST_CELLS = 2**21
_MOST_PASSES = 4


class DifferentRowsError(BetahatError):
    """Two fits that should be of the same rows are not."""


class _UsedRows(NamedTuple):
    """Some used rows: [X y], and as `marks` their responses, weights and places in the input."""

    matrix: Matrix
    marks: Array

    @classmethod
    def of(cls, rows: Rows, batch: Batch, *, weighted: bool) -> _UsedRows:
        weights = batch.weights if weighted else np.ones(batch.n)
        return cls(batch.matrix, np.array([rows.response(batch), weights, batch.positions()]))

    def take(self, rows: slice) -> _UsedRows:
        return _UsedRows(self.matrix.take(rows), self.marks[:, rows])


def embedding(reduced: Fit, full: Fit) -> Array:
    """T such that M̃T, for the full fit's shifted [X y], is the reduced fit's.

    Different responses or weights, and a column outside the span, are errors.
    """
    t, named = _by_name(reduced, full)
    if _factors_agree(reduced, full, t) and _start_alike(reduced, full):
        return t
    return _by_regression(reduced, full, t, named)


def _factors_agree(reduced: Fit, full: Fit, t: Array) -> bool:
    """Whether M̃T has the reduced fit's cross-products, and so its coefficients and its RSS.

    They are compared in the reduced fit's orthonormal basis, where units and offsets hide nothing.
    """
    if not (_on_own_rows(reduced) and _on_own_rows(full)) or reduced.perfect:
        return False
    factor = reduced.solution.factor
    basis = full.solution.factor.r @ t @ factor.inverse[:, factor.independent]
    return bool(np.abs(basis.T @ basis - np.eye(basis.shape[1])).max() < _SAME_SUMS)


def _on_own_rows(fit: Fit) -> bool:
    """Whether the fit's factor is that of its rows and their weights, with nothing estimated."""
    return not fit.least_squares.whitened if fit.least_squares else False


def _start_alike(reduced: Fit, full: Fit) -> bool:
    """Whether the first rows have the same responses and weights, as sums ignore their order."""
    ours, theirs = (_first_part(fit).marks[:2] for fit in (reduced, full))
    shared = min(ours.shape[1], theirs.shape[1])
    return shared > 0 and np.array_equal(ours[:, :shared], theirs[:, :shared])


def _by_regression(reduced: Fit, full: Fit, t: Array, named: Mask) -> Array:
    """T from passes over both fits' rows, starting from `_by_name`.

    One random combination of the `named` columns verifies that they equal their namesakes. The
    others are regressed on the full fit's, with a step of refinement for each later pass.
    """
    plain, kept = plain_solution(full), np.append(reduced.solution.kept, True)
    mix = np.random.default_rng(0).uniform(1, 2, len(kept)) * (named & kept)
    lengths = np.linalg.norm(reduced.solution.factor.r, axis=0)
    mix /= np.where(lengths, lengths, 1)
    unknown = np.flatnonzero(kept & ~named)
    for _ in range(_MOST_PASSES):
        probes = np.column_stack([np.equal.outer(np.arange(len(kept)), unknown), mix])
        sizes, squares, products = _residuals(reduced, full, probes, t @ probes)
        step = plain.basis.T @ products
        noise = _SAME * np.sqrt(sizes) + rounding_error(plain.factor, plain.shift, t @ probes)
        noise += 100 * EPSILON * full.n**0.5 * np.abs(reduced.solution.shift.by) @ np.abs(probes)
        if (fits := squares <= noise**2).all():
            return t
        if not fits[-1]:
            unknown, mix = np.flatnonzero(kept), 0 * mix
            continue
        t[:, unknown] += plain.basis @ step[:, :-1]
        # Where a step would leave most of the residual, no later one will remove it.
        if (stuck := ~fits & (np.einsum("ij,ij->j", step, step) < squares / 2)).any():
            break
    place = unknown[int((stuck if stuck.any() else ~fits).argmax())]
    what = f"`{reduced.design.names[place]}`" if place < len(kept) - 1 else "the offset's change"
    raise BetahatError(
        f"The fits are not nested: {what} in `{reduced.formula}` is not a linear combination of "
        f"the columns of `{full.formula}`. Add it to the larger model, or compare them with "
        + command("rank")
        + " or `cv`."
    )


def _by_name(reduced: Fit, full: Fit) -> tuple[Array, Mask]:
    """T if columns of the same name are equal, and which of the reduced fit's have a namesake."""
    places = {name: place for place, name in enumerate(full.design.names)}
    t = np.zeros((len(places) + 1, len(reduced.design.names) + 1))
    for column, name in enumerate(reduced.design.names):
        if name in places:
            t[places[name], column] = 1
    t[-1, -1] = 1
    named = np.asarray(t.any(axis=0))
    named[-1] = set(reduced.design.formula.offsets) == set(full.design.formula.offsets)
    ours, theirs = reduced.solution.shift, full.solution.shift
    return t + np.outer(theirs.anchor, theirs.by @ t) - np.outer(t @ ours.anchor, ours.by), named


def _residuals(reduced: Fit, full: Fit, probes: Array, images: Array) -> tuple[Array, Array, Array]:
    """For z = M̃·probes and e = z − M̃·images in the two fits: zᵀz, eᵀe and the full fit's M̃ᵀe."""
    sizes, squares = np.zeros((2, probes.shape[1]))
    products = np.zeros(images.shape)
    for ours, theirs in _side_by_side(reduced, full, max(_MOST_CELLS // probes.shape[1], 1)):
        z = ours.matrix.dot(probes)
        sizes += np.einsum("ij,ij->i", z, z)
        z -= theirs.matrix.dot(images)
        squares += np.einsum("ij,ij->i", z, z)
        products += theirs.matrix.transposed_dot(z)
    return sizes, squares, products


def _check_alike(ours: Array, theirs: Array) -> None:
    differs = np.abs(ours[:2] - theirs[:2]) > 100 * EPSILON * np.abs(theirs[:2])
    if not differs.any():
        return
    first = int(differs.any(axis=0).argmax())
    a, b = int(ours[2, first]) + 1, int(theirs[2, first]) + 1
    if a != b:
        raise DifferentRowsError(f"where one has row {a:,}, the other has row {b:,}")
    which = 0 if differs[0, first] else 1
    raise BetahatError(
        f"The fits have different {('responses', 'weights')[which]}: in row {a:,}, "
        f"{ours[which, first]:g} and {theirs[which, first]:g}. Fit both to the same "
        f"{('response, on the same rows in the same order', 'weights')[which]}."
    )


def _side_by_side(reduced: Fit, full: Fit, most: int) -> Iterator[tuple[_UsedRows, _UsedRows]]:
    """The two fits' used rows in step, however their blocks were cut."""
    theirs = None
    with closing(_parts(reduced)) as parts, closing(_parts(full)) as others:
        for ours in parts:
            while ours.matrix.n:
                while theirs is None or not theirs.matrix.n:
                    theirs = next(others)
                size = min(ours.matrix.n, theirs.matrix.n, most)
                pair = ours.take(slice(size)), theirs.take(slice(size))
                _check_alike(pair[0].marks, pair[1].marks)
                yield pair
                ours, theirs = ours.take(slice(size, None)), theirs.take(slice(size, None))


def _first_part(fit: Fit) -> _UsedRows:
    rows = fit.require_rows("`compare`")
    return _UsedRows.of(rows, rows.first(), weighted=bool(fit.weights))


def _parts(fit: Fit) -> Generator[_UsedRows]:
    rows = fit.require_rows("`compare`")
    yield from rows.map(partial(_UsedRows.of, rows, weighted=bool(fit.weights)))


def on_common_rows(fit: Fit, other: Fit) -> Fit:
    """`fit` again, without the rows that `other` leaves out."""
    ours, theirs = (each.require_rows("`common_rows`") for each in (fit, other))
    frame_spec, conditions = theirs.frame_spec, []
    for node in (*frame_spec.numeric, *frame_spec.others):
        value = functions.arguments(node)["x"] if functions.basis_width(node) else node
        conditions.append((value, f"!is.na({value.code})"))
    for weights in filter(None, (frame_spec.weights, frame_spec.frequencies)):
        conditions.append((weights, f"({weights.code}) != 0"))
    conditions += [(s, f"({s.code})") for s in (ours.frame_spec.subset, frame_spec.subset) if s]
    usable = [text for node, text in conditions if all(map(ours.source.find, node.columns()))]
    with without_warnings():
        return fit.update(subset=" & ".join(dict.fromkeys(usable)) or None)
