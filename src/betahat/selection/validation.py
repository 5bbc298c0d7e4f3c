"""How well a model predicts rows that it was not fitted to."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from betahat.data.source import as_names
from betahat.design.folds import Folds, fold_columns
from betahat.design.rows import Rows
from betahat.display import Section
from betahat.errors import BetahatError, warn
from betahat.fit.capabilities import require
from betahat.fit.fit import Fit
from betahat.fit.notes import SEARCHED
from betahat.fit.scales import scale_of_errors
from betahat.fit.smearing import Smearing
from betahat.notes import Note, option
from betahat.results import Titled
from betahat.selection.clustered_folds import clustered_folds, clustered_split, stays_whole
from betahat.selection.held_out import fold_table, leave_one_out, refits, searches
from betahat.selection.losses import ErrorMeasure, held_out_auc, held_out_losses
from betahat.selection.search import Selection
from betahat.wording import counted, listing, number

FitOrSearch = Fit | Selection

# Up to this many rows, leaving one out refits the smearing too, which takes n² steps.
_MOST_SMEARED = 2_000
_MOST_PRINTED = 30
_MEASURES = {"mse": "Mean squared error", "deviance": "Mean deviance"}


@dataclass(frozen=True, eq=False, repr=False)
class Validation(Titled):
    """Errors on held-out rows, with a table `fold, n, mse, rmse, mae`. Means use any weights.

    For a generalised linear model the table has `deviance` too.

    Attributes:
        mse, rmse, mae: Over all the held-out rows.
        loss: The mean of the loss that the fit minimises. For least squares it is `mse`.
        deviance: `loss`, for least squares or a generalised linear model; otherwise NaN.
        auc: For a binomial fit, the area under the ROC curve of the held-out rows; otherwise NaN.
        measure: What `std_error` is of: "deviance" for a generalised linear model, or else "mse".
        std_error: From the spread of the folds or, for one split, of the rows.
        n: The number of rows held out, in each repeat.
        scale: "model" or "response".
    """

    mse: float
    std_error: float
    rmse: float
    mae: float
    loss: float
    deviance: float
    auc: float
    measure: str
    n: int
    scale: str

    def sections(self) -> Iterator[Section]:
        yield self.title
        if 1 < self.table.height <= _MOST_PRINTED:
            yield self.table
        lines = [
            f"Root mean squared error {number(self.rmse)}, mean absolute error {number(self.mae)}"
        ]
        if self.measure != "mse":
            lines.insert(0, f"Mean squared error {number(self.mse)}")
        if not math.isnan(self.auc):
            lines[0] += f" (the Brier score), area under the ROC curve {number(self.auc, 3)}"
        first = (
            f"{_MEASURES[self.measure]} {number(getattr(self, self.measure))} (standard error "
            f"{number(self.std_error, 3)}) on {counted(self.n, 'held-out row')}"
        )
        yield "\n".join([first, *lines])
        if not math.isclose(self.loss, getattr(self, self.measure)):
            yield f"Mean of the fit's own loss {number(self.loss)}"


def as_model(model: object, purpose: str) -> FitOrSearch:
    if not isinstance(model, (Fit, Selection)):
        raise BetahatError(
            f"{purpose} takes a fit or a search's result, not a {type(model).__name__}. "
            "Fit the model with `lm` first. A penalised path has its own `cv_mse`."
        )
    return model


def fit_of(model: FitOrSearch) -> Fit:
    return model.best if isinstance(model, Selection) else model


def is_binomial(fit: Fit) -> bool:
    return fit.distribution.chance if fit.distribution else False


def _rows(model: FitOrSearch) -> tuple[Rows, int | None]:
    """The rows to divide, and their number if it is known."""
    if isinstance(model, Selection):
        return model.search.rows, model.best.n if model.search.split is None else None
    require(model.refit, "Validation")
    return model.require_rows("Validation"), model.n


def independent_units(model: FitOrSearch) -> tuple[str, ...]:
    """The columns within whose groups the model's rows are not independent."""
    return model.search.units if isinstance(model, Selection) else model.dependence.units


def common_folds(
    models: Sequence[FitOrSearch], folds: int | str, repeats: int, group: str | None, seed: int
) -> list[Folds]:
    """The same folds for each model.

    They keep the groups of `group` whole. Without that or a column of folds, they keep whole the
    clusters of the model that has most cluster columns. If those are few, each is a fold.
    """
    own = not (group or fold_columns(folds))
    units = max(map(independent_units, models), key=len) if own else as_names(group)
    return [
        clustered_folds(rows, folds, units, repeats=repeats, seed=seed, n=n, capped=own)
        for rows, n in map(_rows, models)
    ]


def split(model: FitOrSearch, train: float, group: str | None, seed: int) -> Folds:
    """A model's rows in two parts, which keep its independent units or else a `group` whole."""
    rows, n = _rows(model)
    return clustered_split(rows, train, as_names(group) or independent_units(model), seed, n)


def validate(
    model: FitOrSearch,
    folds: Folds,
    scale: str | None,
    *,
    weighted: bool = True,
    by_mse: bool = False,
) -> Validation:
    """A model's errors on these folds. `by_mse` sets aside a loss of the fit's own."""
    fit = fit_of(model)
    chosen, notes = scale_of_errors(fit.design, fit.link, scale)
    link = chosen if chosen.scale == "response" else None
    notes += _cautions(model, folds, weighted)
    lost: Counter[str] = Counter()
    own_loss = None if fit.least_squares or by_mse else require(fit.refit, "Validation").loss
    name = "deviance" if own_loss and fit.deviance_tests else "mse"
    groups = _smearing_groups(model, folds.rows) if chosen.smeared else None
    measure = ErrorMeasure(link, weighted, own_loss, groups)
    exactly = chosen.smeared and folds.n <= _MOST_SMEARED
    if model is fit and fit.least_squares and folds.leaves_one_out and not exactly:
        table, losses = leave_one_out(fit, folds, measure, lost)
        std_error, auc = losses.row_error(), math.nan
    else:
        if isinstance(model, Selection):
            fits = searches(model.search, folds, lost)
        else:
            fits = refits(fit, folds, lost)
        losses = held_out_losses(fits, measure)
        table = fold_table(losses, folds, deviance=name == "deviance")
        auc = held_out_auc(fits, weighted) if is_binomial(fit) else math.nan
        judged = losses if name == "deviance" else losses.squared()
        if folds.train is None:
            std_error = folds.std_error(judged.loss, judged.weight).item()
        else:
            std_error = judged.row_error()
    if lost:
        notes.insert(0, _lost_note(lost))
        warn(notes[0])
    what = "Holdout validation" if folds.train is not None else "Cross-validation"
    subject = f"the search for {fit.design.response}" if model is not fit else fit.formula
    total = losses.total()
    return Validation(
        f"{what} of {subject}\nBy {folds.description}",
        table,
        tuple(notes),
        mse=float(total.mse),
        std_error=std_error,
        rmse=math.sqrt(total.mse),
        mae=float(total.mae),
        loss=float(total.mean_loss),
        deviance=float(total.mean_loss) if fit.least_squares or name == "deviance" else math.nan,
        auc=auc,
        measure=name,
        n=round(float(total.n) / folds.repeats),
        scale="response" if link else "model",
    )


def _smearing_groups(model: FitOrSearch, rows: Rows) -> Smearing | None:
    """The fit's smearing, with its groups told from the columns of `rows`: a search has more."""
    fit = fit_of(model)
    if (smearing := fit.smearing) is None or model is fit:
        return smearing
    own, columns = smearing.membership, {name: j for j, name in enumerate(rows.design.names)}
    membership = np.zeros((len(columns) + 2, own.shape[1]))
    for j in np.flatnonzero(own[:-2].any(axis=1)):
        membership[columns[fit.design.names[j]]] = own[j]
    membership[-1] = own[-1] + rows.shift.by @ membership[:-1] - fit.solution.shift.by @ own[:-1]
    return smearing._replace(membership=membership)


def _cautions(model: FitOrSearch, folds: Folds, weighted: bool) -> Iterator[Note]:
    fit = fit_of(model)
    if fit.dependence.modelled and not fit.multilevel:
        _check_independent(fit.dependence.group, folds)
    if fit.least_squares and fit.likelihood and fit.likelihood.structure:
        text = "The errors' structure is that estimated from all the rows; each fold reuses it."
        yield Note("structure_reused", text)
    if fit.refit and fit.refit.absorb:
        text = "A held-out row whose level has no training rows is given the mean effect."
        yield Note("average_effects", text)
    if model is fit and SEARCHED in fit.caveats:
        yield Note(
            "searched",
            "A search chose these terms on all the rows, so this error is too low.",
            "Validate the search's result, not its `best`, to repeat the search in each fold.",
        )
    if fit.dependence.serial and not fit.dependence.units and folds.column is None:
        yield Note(
            "neighbours_in_training",
            "Random folds put a row's neighbours in time into the training set, which understates "
            "the error.",
            "Give " + option("folds") + " a column of consecutive periods.",
        )
    if fit.weights and weighted:
        yield Note("weighted", f"The errors are averaged with the weights `{fit.weights.label}`.")


def _check_independent(group: str | None, folds: Folds) -> None:
    """Whitening mixes correlated rows, so they must share a fold."""
    if group is None:
        raise BetahatError(
            "The errors of all the rows are correlated, so no fold is independent of the others. "
            "Fit to the earlier rows with " + option("subset") + ", and score the fit on the rest."
        )
    if folds.column != group and not stays_whole(folds.rows, group, folds.of):
        raise BetahatError(
            f"These folds divide groups of `{group}`, within which the errors are correlated. "
            "Give a number of folds and " + option("group", group) + ", which keeps them whole."
        )


def _lost_note(lost: Counter[str]) -> Note:
    return Note(
        "not_estimable_in_fold",
        f"Some training sets cannot estimate {listing(lost, most=6)}, as when a level is rare. "
        "Those refits leave the column out, as they would an aliased one, and still predict.",
    )
