"""A fitted model: its estimates, with the means to print, predict, update and save them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

from betahat.data.opening import Data
from betahat.data.saved import write_document
from betahat.data.write import PathLike, check_not_input
from betahat.design.lagged import Timeline
from betahat.design.weights import PRECISION
from betahat.display import Section
from betahat.errors import BetahatError
from betahat.fit.capabilities import require
from betahat.fit.codes import code_notes
from betahat.fit.equation import Equation
from betahat.fit.estimates import Estimates
from betahat.fit.notes import reading_aids
from betahat.fit.predict import Prediction, predict
from betahat.fit.recipe import Recipe
from betahat.fit.storage import fit_to_saved
from betahat.fit.summary import summary
from betahat.formula.lags import lags_in
from betahat.formula.terms import updated
from betahat.notes import Note


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fit(Estimates):
    """A fitted model of any kind. Everything else is a function of one.

    Attributes:
        recipe: How to fit it again; None for a fit that was loaded.
    """

    # The `model` of its saved file. A kind of fit without one cannot be saved.
    saved_as: ClassVar[str | None] = None

    recipe: Recipe | None = None

    @cached_property
    def notes(self) -> tuple[Note, ...]:  # type: ignore[override]
        """Sentences on anything that needs a look. A clean fit has none."""
        return (*self._lasting_notes, *reading_aids(self))

    @cached_property
    def _lasting_notes(self) -> tuple[Note, ...]:
        """Those that come from the rows, and so are saved."""
        return (*self.caveats, *code_notes(self))

    @property
    def input_files(self) -> Sequence[str]:
        return self.rows.source.files if self.rows else ()

    def predict(
        self,
        new: Data = None,
        *,
        interval: str | None = None,
        level: float = 0.95,
        scale: str | None = None,
        keep: str | Sequence[str] | None = None,
        subset: str | None = None,
        output: PathLike | None = None,
    ) -> Prediction:
        """Predict the response, for `new` rows or the fit's own.

        Args:
            new: A file, a table, or a dict such as `{"TV": [100, 150], "radio": 20}`.
            interval: "confidence" for the mean, "prediction" for one new observation, or "band"
                for all the means at once (Working and Hotelling 1929).
            level: The interval's confidence level.
            scale: "model" or "response". By default a transformed response stays on the model's
                scale, and a generalised linear model gives the response's.
            keep: Columns of the data to carry along, such as an ID.
            subset: A condition on the new rows. The others get NaN.
            output: A CSV, TSV, Parquet or Arrow file to stream the rows to.
        """
        return predict(
            self.prediction_equation(), new, scale, keep, subset, output, interval, level
        )

    def prediction_equation(self) -> Equation:
        """What `predict` and `score` work from."""
        return Equation(
            design=self.design,
            shift=self.solution.shift,
            link=self.link,
            distribution=self.distribution,
            rows=self.rows,
            linear_predictor=self.linear_predictor,
            find_smearing=lambda: self.smearing,
            find_support=lambda: self.support,
            precisions=self.weights if self.weight_type is PRECISION else None,
            inference=self,
        )

    def update(self, formula: str | None = None, **options: Any) -> Self:
        """Fit again with changes. In `formula`, `.` is the same side as it stands: ". ~ . + age".

        Any option of the function that made the fit may be given, and `data`.
        """
        if self.recipe is None:
            raise BetahatError("This fit has only its estimates. Fit the model to the data again.")
        data = (
            options.pop("data")
            if "data" in options
            else self.require_rows("`update`").source.original
        )
        old = self.design.formula
        new = old._replace(cautions=()) if formula is None else updated(old, formula)
        lagged = bool(lags_in(filter(None, (new.response, *new.variables, *new.offsets))))
        lagged |= Timeline.of(self.design.learned) is not None
        return self.recipe.fitter(new, data, **self.recipe.changed(options, lagged))

    def save(self, path: PathLike) -> None:
        """Write the fit as JSON, without its rows. `load` reads it back."""
        if self.saved_as is None:
            raise BetahatError(
                f"A fit from {self.method} cannot be saved. Keep its `table` or its `to_dict()`."
            )
        check_not_input(path, self.input_files)
        write_document(path, self.saved_as, self.to_saved())

    def to_saved(self) -> dict[str, Any]:
        """The fields that `save` writes."""
        return fit_to_saved(self) | {"notes": self._lasting_notes}

    def sections(self) -> Iterator[Section]:
        return summary(self)

    def _values(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("formula", "method", "n", "df_resid")}
        values |= {**self.statistics, "f_test": self.f_test, "aliased": self.aliased}
        return values | {"cov": self.covariance.name, "level": self.level}


def check_fit(fit: object, function: str) -> None:
    """Refuse anything but a `Fit`. Another kind of model may give its reason as `inference`."""
    if not isinstance(fit, Fit):
        require(getattr(fit, "inference", None), f"`{function}`")
        raise BetahatError(
            f"`{function}` takes a fit, such as `lm` gives, not a {type(fit).__name__}."
        )
