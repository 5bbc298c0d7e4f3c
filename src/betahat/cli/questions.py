"""The commands `explore`, `describe`, `explain`, `what-if` and `optimize`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

import betahat as bh
from betahat.cli.naming import VariableLabels, VariableUnits, by_name
from betahat.cli.options import (
    AnyModel,
    At,
    DataPath,
    FormulaText,
    Scale,
    Subset,
    Words,
    assignments,
    single_values,
)
from betahat.cli.output import Output
from betahat.cli.reading import Reading
from betahat.errors import BetahatError

if TYPE_CHECKING:
    from betahat.questions.optimizing.optimize import Optimum
    from betahat.questions.what_if import WhatIf


@Parameter(name="*", group=Group("What if", sort_key=0))
@dataclass(frozen=True)
class Change:
    """The options of `what_if`."""

    add: Annotated[Words, Parameter(alias="--change")] = None
    """Amounts to add: `TV=20 radio=-5`."""
    times: Words = None
    """Multiples: `TV=1.1`."""
    start: Words = None
    """Values to start from: `sex=female`."""
    to: Words = None
    """Values to go to: `sex=male`."""
    by: list[str] | None = None
    """Average within each group of this. Give it again for another."""
    scale: Scale = None

    def require(self) -> None:
        if not (self.add or self.times or self.to):
            raise BetahatError(
                "Say what changes, with --add TV=20, --times TV=1.1 or --to sex=male."
            )

    def ask(self, fit: bh.Fit, at: list[str] | None) -> WhatIf:
        design = fit.design
        return bh.what_if(
            fit,
            single_values(self.add, design),
            times=single_values(self.times, design),
            start=single_values(self.start, design),
            to=single_values(self.to, design),
            at=assignments(at, design),
            by=self.by,
            scale=self.scale,
            level=fit.level,
        )


@Parameter(name="*", group=Group("Best choice", sort_key=0.5))
@dataclass(frozen=True)
class Goal:
    """The options of `optimize`."""

    over: Words = None
    """The amounts to choose."""
    total: float | None = None
    """What they must add up to."""
    objective: str | None = None
    """What to maximise, if not the response: `"20*sales - TV"`."""
    minimize: bool = False
    """Find the smallest value instead."""
    bounds: Words = None
    """Least and greatest: `TV=10,80 radio=5,inf`."""
    extrapolate: bool = False
    """Allow answers beyond the data."""

    def require(self) -> None:
        if not self.over:
            raise BetahatError("Say which amounts to choose, such as --over TV radio.")

    def ask(self, fit: bh.Fit, at: list[str] | None, scale: str | None = None) -> Optimum:
        design = fit.design
        options: dict[str, Any] = vars(self) | {"bounds": assignments(self.bounds, design)}
        return bh.optimize(fit, at=assignments(at, design), scale=scale, level=fit.level, **options)


def explore(
    data: DataPath,
    /,
    *,
    response: Annotated[str | None, Parameter(help="Correlate each column with this.")] = None,
    by: Annotated[str | None, Parameter(help="Give the means in each group of this.")] = None,
    columns: Annotated[Words, Parameter(help="Describe only these.")] = None,
    subset: Subset = None,
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Summarise each column, the missing values and the correlations.

    **Examples**

    ```
    betahat explore example:marketing --response sales
    betahat explore example:penguins --by species --plot pairs.png
    ```
    """
    source = reading.open(data)
    out.show(bh.explore(source, response=response, by=by, columns=columns, subset=subset))


def describe(
    data: DataPath,
    /,
    *,
    by: Annotated[
        str | None, Parameter(help="Give each group of this column its own column.")
    ] = None,
    columns: Annotated[Words, Parameter(help="Describe only these.")] = None,
    median: Annotated[
        Words, Parameter(help="Give these as medians. By default, the skewed ones.")
    ] = None,
    labels: Annotated[Words, Parameter(help='What to call them: `"age=Age (years)"`.')] = None,
    units: VariableUnits = None,
    subset: Subset = None,
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Make a paper's Table 1: means or medians, counts, missing values and group differences.

    **Examples**

    ```
    betahat describe example:penguins --by sex
    betahat describe example:penguins --by species -o table1.docx
    ```
    """
    source, words = reading.open(data), {"labels": by_name(labels), "units": by_name(units)}
    out.show(bh.describe(source, by=by, columns=columns, subset=subset, median=median, **words))


def explain(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    focus: Annotated[Words, Parameter(help="Describe only these predictors.")] = None,
    labels: VariableLabels = None,
    units: VariableUnits = None,
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Say what a model finds, in sentences.

    **Examples**

    ```
    betahat explain example:marketing "sales ~ TV + radio + newspaper"
    betahat explain example:penguins "log(body_mass_g) ~ species * sex" \
        --focus sex
    ```
    """
    fit = model.fit(formula, data, reading)
    out.show(bh.explain(fit, focus=focus, labels=by_name(labels), units=by_name(units)))


def what_if(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    at: At = None,
    change: Change = Change(),
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Estimate how the response changes when predictors do.

    **Examples**

    ```
    betahat what-if example:marketing "sales ~ TV * radio" --add TV=20
    betahat what-if example:marketing "sales ~ sqrt(TV) * radio" \
        --times TV=1.1 --by region
    betahat what-if example:penguins "body_mass_g ~ species * sex" \
        --start sex=female --to sex=male
    ```
    """
    change.require()
    out.show(change.ask(model.fit(formula, data, reading), at))


def optimize(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    at: At = None,
    scale: Scale = None,
    goal: Goal = Goal(),
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Split a budget, or choose a setting, for the best response.

    **Examples**

    ```
    betahat optimize example:marketing "sales ~ sqrt(TV) * radio" \
        --over TV radio --total 100
    betahat optimize example:marketing "sales ~ sqrt(TV)" \
        --over TV --objective "20*sales - TV"
    ```
    """
    goal.require()
    out.show(goal.ask(model.fit(formula, data, reading), at, scale))
