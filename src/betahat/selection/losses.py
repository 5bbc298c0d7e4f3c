"""The errors of refitted models on the rows that they did not see."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array, Indices
from betahat.design.batch import Batch
from betahat.design.folds import Folds, Turn, by_fold
from betahat.fit.links import Link
from betahat.fit.smearing import Smearing
from betahat.linalg.matrix import Matrix
from betahat.selection.concordance import Concordance

# Up to this many, predicting each row by every fold's models costs less than sorting the rows.
_FEW_MODELS = 32
# A group's share of the training rows' weight that is only rounding error.
_EMPTY = 1e-12


class Losses(NamedTuple):
    """Sums over held-out rows, in arrays of one shape.

    Attributes:
        n, weight: The rows, and Σw.
        squares, absolute, fourth: Σwe², Σw|e| and Σwe⁴.
        loss: The weighted sum of the fit's own loss, which is `squares` unless it has another.
        loss_squares: That of its squares.
    """

    n: Array
    weight: Array
    squares: Array
    absolute: Array
    fourth: Array
    loss: Array
    loss_squares: Array

    @classmethod
    def of(cls, errors: Array, weights: Array | None, loss: Array | None = None) -> Losses:
        """Those of each row alone."""
        ones, squares = np.ones_like(errors), errors**2
        loss = squares if loss is None else loss
        terms = ones, squares, np.abs(errors), squares**2, loss, loss**2
        return cls(ones, *(terms if weights is None else (weights * term for term in terms)))

    def total(self) -> Losses:
        return Losses(*(part.sum() for part in self))

    @property
    def mse(self) -> Array:
        return self.squares / self.weight

    @property
    def mae(self) -> Array:
        return self.absolute / self.weight

    @property
    def mean_loss(self) -> Array:
        return self.loss / self.weight

    def squared(self) -> Losses:
        """The same, with the squared error in place of the fit's own loss."""
        return self._replace(loss=self.squares, loss_squares=self.fourth)

    def row_error(self) -> float:
        """The standard error of the overall `mean_loss`, with each row as a fold."""
        total = self.total()
        mean = float(total.mean_loss)
        spread = max(float(total.loss_squares / total.weight) - mean * mean, 0)
        return math.sqrt(spread / (total.n - 1)) if total.n > 1 else math.nan


class ErrorMeasure(NamedTuple):
    """How the errors of held-out rows are measured.

    Attributes:
        link: The way to the response's own scale; None to stay on the model's.
        loss: As `Refit.loss`; None for the squared error.
        groups: The whole fit's smearing, whose groups every refit keeps.
    """

    link: Link | None = None
    weighted: bool = True
    loss: Callable[[Array, Array], Array] | None = None
    groups: Smearing | None = None

    def shares(self, batch: Batch) -> Array:
        """Each row's share in the groups that are smeared apart: rows × groups."""
        return self.groups.shares(batch.matrix).T if self.groups else np.ones((batch.n, 1))


class FoldFits:
    """The models that each turn fitted to its training rows, and what they predict.

    Args:
        thetas: Each turn's θs, with a row for each model.
        effects: What each turn's absorbed effects add to a row's η.
        limits: Each row's η in the whole fit. Where that is infinite, so it is in every refit.

    Attributes:
        shape: repeats × folds × models.
    """

    def __init__(
        self,
        folds: Folds,
        thetas: Mapping[Turn, Array],
        effects: Mapping[Turn, Callable[[Batch], Array]] | None = None,
        limits: Callable[[Batch], Array] | None = None,
    ) -> None:
        self.folds, self._effects, self._limits = folds, effects or {}, limits
        models, width = thetas[folds.turns[0]].shape
        self.shape = folds.repeats, folds.count, models
        self._betas = np.zeros((*self.shape, width))
        for turn, theta in thetas.items():
            self._betas[turn][:, :-1] = theta[:, :-1]  # y stays out of the sum: it may dwarf η

    def held_out(self, batch: Batch, repeat: int, dealt: Indices) -> tuple[Array, Array]:
        """Each row's η under the models of its own fold, and the response less that: models × n."""
        shifted = _by_own_fold(batch.matrix, dealt, self._betas[repeat])
        for (each, fold), effects in self._effects.items():
            if each == repeat:
                shifted += effects(batch) * (dealt == fold)
        rows = self.folds.rows
        offset = batch.frame.offset(rows.design.formula.offsets)
        eta = shifted + (offset + rows.shift.by[-1])
        if self._limits:
            eta = np.where(np.isinf(limits := self._limits(batch)), limits, eta)
        return eta, batch.matrix.dense[-1] - shifted  # a large mean then costs no digits

    def residuals(self, batch: Batch, turn: Turn) -> Array:
        """The response less η, under one turn's models: models × n."""
        effects = self._effects[turn](batch) if self._effects else 0
        return np.asarray(batch.matrix.dense[-1] - batch.matrix.dot(self._betas[turn].T) - effects)


def _by_own_fold(matrix: Matrix, dealt: Indices, betas: Array) -> Array:
    """Each row times the coefficients of its own fold's models: models × n."""
    count, models, width = betas.shape
    if count * models <= _FEW_MODELS:
        every = matrix.dot(betas.reshape(-1, width).T).reshape(count, models, matrix.n)
        return every[dealt, :, np.arange(matrix.n)].T
    products, (order, parts) = np.empty((models, matrix.n)), by_fold(dealt)
    for fold, part in parts:
        products[:, order[part]] = matrix.take(order[part]).dot(betas[fold].T)
    return products


def held_out_losses(fits: FoldFits, measure: ErrorMeasure) -> Losses:
    """The losses of each turn's models: repeats × held-out folds × models."""
    folds, (link, weighted, loss, _) = fits.folds, measure
    smearing = _smearing(fits, link, measure) if link and link.smeared else None

    def summed(batch: Batch) -> Array:
        sums = np.empty((len(Losses._fields), *fits.shape))
        y, weights = folds.rows.response(batch), batch.frame.weights if weighted else None
        for repeat, dealt in enumerate(folds.of(batch)):
            etas, residuals = fits.held_out(batch, repeat, dealt)
            for model, (eta, errors) in enumerate(zip(etas, residuals, strict=True)):
                own: Any = ()
                if smearing is not None:
                    own = np.vecdot(smearing[:, repeat, dealt, model], measure.shares(batch))
                if link:
                    errors = link.observed(y) - link.mean(eta, own)
                terms = Losses.of(errors, weights, loss(y, eta) if loss else None)
                sums[:, repeat, :, model] = [np.bincount(dealt, t, folds.count) for t in terms]
        return sums

    return Losses(*folds.rows.reduce(summed)[:, :, folds.held_out.start :])


def held_out_auc(fits: FoldFits, weighted: bool) -> float:
    """The AUC of all the held-out rows' predictions together, averaged over the repeats."""
    folds = fits.folds

    def counted(repeat: int, batch: Batch) -> Concordance:
        dealt = folds.of(batch)[repeat]
        (eta,), _ = fits.held_out(batch, repeat, dealt)
        held = dealt >= folds.held_out.start
        weights = batch.weights[held] if weighted else 1.0
        return Concordance(eta[held], folds.rows.response(batch)[held], weights)

    return fmean(folds.rows.reduce(partial(counted, r)).auc() for r in range(folds.repeats))


def _smearing(fits: FoldFits, link: Link, measure: ErrorMeasure) -> Array:
    """Each turn's smearing, from its training rows: terms × repeats × folds × models × groups."""
    folds, groups = fits.folds, len(measure.groups.means) if measure.groups else 1
    shape = (len(link.residual_terms(np.zeros(1))), *fits.shape, groups)

    def summed(batch: Batch) -> tuple[Array, Array]:
        dealt, sums, sizes = folds.of(batch), np.zeros(shape), np.zeros(shape[1:])
        shares = measure.shares(batch) * folds.rows.averaging_weights(batch)[:, None]
        for repeat, fold in folds.turns:
            fitted = folds.trains(dealt[repeat], fold)
            residuals = fits.residuals(batch, (repeat, fold))[:, fitted]
            sums[:, repeat, fold] = link.residual_terms(residuals) @ shares[fitted]
            sizes[repeat, fold] = shares[fitted].sum(axis=0)
        return sums, sizes

    sums, sizes = folds.rows.reduce(summed)
    total = sizes.sum(axis=-1, keepdims=True)
    with np.errstate(divide="ignore", invalid="ignore"):
        pooled = sums.sum(axis=-1, keepdims=True) / total
        return np.where(sizes > _EMPTY * total, sums / sizes, pooled)
