"""A fit by two-stage least squares."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from betahat.data.saved import Saved, check_field
from betahat.display import Section
from betahat.estimators.iv.anderson_rubin import Intervals, anderson_rubin
from betahat.estimators.iv.checks import agreement, strength
from betahat.estimators.iv.first_stage import first_stages
from betahat.estimators.iv.notes import remarks, weakness
from betahat.estimators.iv.stages import Stages
from betahat.estimators.linear import LinearFit
from betahat.estimators.ols.fit import LeastSquaresFit
from betahat.fit.capabilities import (
    NO_LEAST_SQUARES,
    NO_LIKELIHOOD,
    NO_REFIT,
    NO_ROWS,
    Unavailable,
    require,
)
from betahat.fit.diagnosis import Diagnosis
from betahat.fit.storage import fit_fields
from betahat.notes import Note, command, option
from betahat.results import Test
from betahat.wording import listing

_MAIN_TESTS = ("weak_instruments", "wu_hausman", "sargan")
_TEST_NUMBERS = ("statistic", "df", "df_denom", "p_value")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class IVFit(LinearFit):
    """A fit by two-stage least squares. The residuals are e = y − Xβ̂, and there is no likelihood.

    `solution` is that of [X̂, X̂β̂ + e], which has the right coefficients and the right `rss`.

    Attributes:
        endogenous, instruments: The terms' names.
        diagnostics: `Test`s under "weak_instruments", "wu_hausman" and "sargan". With several
            endogenous columns the first is the weakest of the "weak_instruments[name]".
        tss: The response's sum of squares about its fit by any constant and absorbed effects.
        stages: The factor of all the variables; None for a fit that was loaded.
    """

    saved_as: ClassVar[str] = "iv"

    instruments: tuple[str, ...] = ()
    diagnostics: dict[str, Test] = field(default_factory=dict)
    tss: float = math.nan
    stages: Stages | None = None
    saved_intervals: Intervals | None = None

    @property
    def within_r2(self) -> float:
        """1 − RSS/TSS. It may be negative, since the RSS is not what was minimised."""
        return math.nan if self.constant_response else 1 - self.rss / self.tss

    @property
    def abbreviation(self) -> str:
        return "2SLS"

    @property
    def likelihood(self) -> Unavailable:
        return NO_LIKELIHOOD.because("an instrumental-variables fit has no likelihood")

    @property
    def refit(self) -> Unavailable:
        return NO_REFIT.because(
            "an instrumental-variables fit would need its first stage repeated, and does not aim "
            "at the least prediction error",
            "For robust errors give `iv` "
            + option("cov", "HC1")
            + " or "
            + option("cluster")
            + ". To judge the instruments, see its `diagnostics`.",
        )

    @property
    def least_squares(self) -> Unavailable:
        return NO_LEAST_SQUARES.because(
            "an instrumental-variables fit does not minimise its sum of squares",
            "See the fit's `diagnostics`, or fit its first stage with " + command("lm") + ".",
        )

    @cached_property
    def anderson_rubin(self) -> Intervals | None:
        """The endogenous coefficient's confidence set that holds however weak the instruments are.

        It is a tuple of (low, high) at the fit's `level`, and may be unbounded or empty. It is None
        with several endogenous columns, or with too few clusters to test the instruments.
        """
        if self.stages is None:
            return self.saved_intervals
        name, *others = self.stages.endogenous
        if others or not self.df_resid:
            return None
        return anderson_rubin(self.stages, self.coef[name], self.level)

    @cached_property
    def first_stage(self) -> dict[str, LeastSquaresFit]:
        """The regression of each endogenous column on the instruments and the other terms."""
        if self.stages is None or self.recipe is None:
            return require(NO_ROWS, "`first_stage`")
        return first_stages(self.stages, self.recipe, self.level)

    @property
    def statistics(self) -> Mapping[str, Any]:
        return {**super().statistics, "first_stage_f": self.first_stage_f}

    @property
    def first_stage_f(self) -> float:
        """The F test of the instruments in the weakest first stage."""
        return self.diagnostics["weak_instruments"].statistic

    def own_checks(self) -> Iterator[Diagnosis]:
        yield strength(self.diagnostics["weak_instruments"], self.endogenous)
        yield agreement(self.diagnostics["sargan"], self.instruments)

    def own_warnings(self) -> Iterator[Note]:
        if self.stages:
            yield from weakness(
                self.stages, self.diagnostics, self.level, lambda: self.anderson_rubin
            )

    def own_notes(self) -> Iterator[Note]:
        if self.stages:
            yield from remarks(self.stages, self.diagnostics, self.level)

    def details(self) -> Iterator[Section]:
        yield from super().details()
        yield "\n".join(self._instrument_lines())

    def _instrument_lines(self) -> Iterator[str]:
        yield (
            f"Endogenous: {listing(self.endogenous, quote='')}. "
            f"Instruments: {listing(self.instruments, quote='')}"
        )
        several = len(self.diagnostics) > len(_MAIN_TESTS)
        for name, test in self.diagnostics.items():
            if test.statistic >= 0 and not (several and name == "weak_instruments"):
                yield f"{test.title}: {test.summary}"

    def to_saved(self) -> dict[str, Any]:
        tests = {
            name: {part: getattr(test, part) for part in ("title", *_TEST_NUMBERS, "notes")}
            for name, test in self.diagnostics.items()
        }
        return super().to_saved() | self._own_values() | {"diagnostics": tests, "tss": self.tss}

    def _own_values(self) -> dict[str, Any]:
        names = ("endogenous", "instruments", "diagnostics", "anderson_rubin")
        return {name: getattr(self, name) for name in names}

    def _values(self) -> dict[str, Any]:
        return super()._values() | self._own_values()


def from_saved(saved: Saved) -> IVFit:
    def test(part: Saved) -> Test:
        statistic, df, df_denom, p_value = (part.number(n, finite=False) for n in _TEST_NUMBERS)
        return Test(part.get("title", str), statistic, df, df_denom, p_value, part.notes("notes"))

    tests, intervals = saved.part("diagnostics"), None
    check_field(set(_MAIN_TESTS) <= set(tests.names()), "diagnostics")
    if "anderson_rubin" in saved:
        ends = saved.array("anderson_rubin", None, 2, finite=False).tolist()
        intervals = tuple((low, high) for low, high in ends)
    fit = IVFit(
        **fit_fields(saved),
        endogenous=saved.texts("endogenous"),
        instruments=saved.texts("instruments"),
        diagnostics={name: test(tests.part(name)) for name in tests.names()},
        tss=saved.number("tss"),
        saved_intervals=intervals,
    )
    check_field(fit.tss > 0 or fit.constant_response, "tss")
    return fit
