"""Cross-validation, and validation on one random split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from betahat.data.changes import in_one_call
from betahat.selection.ranking import Ranking, rank
from betahat.selection.validation import (
    FitOrSearch,
    Validation,
    as_model,
    common_folds,
    split,
    validate,
)


@overload
def cv(fit: FitOrSearch, **options: Any) -> Validation: ...
@overload
def cv(fit: Sequence[FitOrSearch], **options: Any) -> Ranking: ...
@in_one_call  # type: ignore[misc]
def cv(
    fit: FitOrSearch | Sequence[FitOrSearch],
    *,
    folds: int | str = 10,
    repeats: int = 1,
    group: str | None = None,
    scale: str | None = None,
    seed: int = 0,
) -> Validation | Ranking:
    """Cross-validation: refit without each fold in turn, and predict that fold.

    The columns stay as the fit made them, with its levels and knots. Under least squares, leaving
    out one row at a time needs no refit, since the error is eᵢ/(1 − hᵢ) (Allen 1974). No training
    row shares a cluster with a held-out row, in either of two cluster columns.

    Args:
        fit: A fit; a search's result, whose search is then repeated in each fold; or a list of
            either, to `rank` on the same folds.
        folds: A count, "loo" to leave out each row or group in turn, or a column of folds.
        repeats: How many times to draw new folds.
        group: A column whose groups stay in one fold; by default the fit's clusters.
        scale: For a transformed response, "model" or "response". A `glm` has only the second.
        seed: The seed of the folds, which are drawn by the rows' positions or by group.
    """
    if isinstance(fit, (list, tuple, dict)):
        return rank(fit, by="cv", folds=folds, repeats=repeats, group=group, scale=scale, seed=seed)
    model = as_model(fit, "`cv`")
    return validate(model, common_folds([model], folds, repeats, group, seed)[0], scale)


@in_one_call
def holdout(
    fit: FitOrSearch,
    *,
    train: float = 2 / 3,
    group: str | None = None,
    scale: str | None = None,
    seed: int = 0,
) -> Validation:
    """Refit to a random share of the rows, and predict the others.

    Args:
        fit: A fit, or a search's result, whose search is then repeated on the training rows.
        train: The share of the rows, or of the groups, to fit to.
        group: A column whose groups stay on one side; by default the fit's clusters.
        scale: For a transformed response, "model" or "response". A `glm` has only the second.
        seed: The seed of the split, which is drawn by the rows' positions or by group.
    """
    return validate(fit, split(as_model(fit, "`holdout`"), train, group, seed), scale)
