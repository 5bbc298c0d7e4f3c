"""What a model predicts from. A fit has one equation, and a penalised path has one for each λ."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from betahat.arrays import Array
from betahat.data.opening import Data, as_source
from betahat.data.source import as_names
from betahat.design.batch import Batch
from betahat.design.new_rows import new_rows
from betahat.design.prepare import column_or_expression
from betahat.design.rows import Rows
from betahat.errors import BetahatError
from betahat.fit.capabilities import NO_ROWS, Unavailable, require
from betahat.fit.distribution import Distribution
from betahat.fit.estimates import Estimates
from betahat.fit.links import Link
from betahat.fit.smearing import Smearing
from betahat.fit.support import Support
from betahat.formula.design import Design
from betahat.formula.syntax import Node
from betahat.linalg.shift import Shift
from betahat.notes import Note, option
from betahat.wording import listing


@dataclass(frozen=True, kw_only=True)
class Equation:
    """All that `predict` and `score` ask of a model.

    Attributes:
        rows: The rows that were fitted; None if the model was loaded.
        linear_predictor: η for a batch of those rows or of new ones, with any offset.
        find_smearing, find_support: Each may take a pass, so it is called only if it is needed.
        precisions: The weights, unless they are frequencies or sampling weights.
        inference: The fit that gives the predictions' standard errors.
        notes: Caveats that hold for every prediction.
    """

    design: Design
    shift: Shift
    link: Link
    distribution: Distribution | Unavailable
    rows: Rows | None
    linear_predictor: Callable[[Rows, Batch], Array]
    find_smearing: Callable[[], Smearing | None]
    find_support: Callable[[], Support]
    precisions: Node | None
    inference: Estimates | Unavailable
    notes: tuple[Note, ...] = ()

    @property
    def smearing(self) -> Smearing | None:
        return self.find_smearing()

    def rows_to_predict(
        self,
        new: Data,
        *,
        keep: str | Sequence[str] | None = None,
        subset: str | None = None,
        error_inputs: Sequence[Node] = (),
        response: bool = False,
    ) -> Rows:
        """A user's `new` rows, which must have every predictor, or else the model's own."""
        kept, fit = as_names(keep), self.inference
        if new is None:
            if subset is not None:
                raise BetahatError(option("subset") + " chooses among new rows, so give those too.")
            lacking = NO_ROWS.because("this fit has no rows", "Instead, give the rows to predict.")
            own = require(self.rows or lacking, "Predicting without new rows")
            return own.once().reading(keep=kept)
        source = as_source(new)

        def absent(names: Iterable[str]) -> list[str]:
            return [name for name in names if source.find(name) is None]

        if names := absent(name for node in error_inputs for name in node.columns()):
            raise BetahatError(
                f"The error variance differs by row, so a prediction interval needs "
                f"{listing(names)} for the new rows. Add it, or use "
                + option("interval", "confidence")
                + "."
            )
        groups = [name for name in fit.effect_inputs if not absent([name])] if fit else []
        variables = fit.effect_variables if fit and groups else ()
        extra = list(dict.fromkeys([*error_inputs, *variables]))
        needed = [*self.design.predictors, *(name for node in extra for name in node.columns())]
        if names := absent(needed):
            raise BetahatError(
                f"The new rows lack {listing(names)}, which the model needs. Add values."
            )
        chosen = None if subset is None else column_or_expression("subset", subset, source)
        rows = new_rows(
            self.design,
            self.shift,
            source,
            response=response,
            extra=extra,
            subset=chosen,
            keep=kept,
        )
        return rows.reading(groups, kept) if groups else rows
