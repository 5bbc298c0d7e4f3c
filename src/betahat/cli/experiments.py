"""The commands `importance`, `power` and `calibrate`."""

from __future__ import annotations

from typing import Annotated, Literal

from cyclopts import Parameter

import betahat as bh
from betahat.cli.naming import named_numbers
from betahat.cli.options import (
    AnyModel,
    At,
    DataPath,
    FormulaText,
    Scale,
    Seed,
    single_values,
)
from betahat.cli.output import Output
from betahat.cli.reading import Reading


def importance(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    seed: Seed = 0,
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Share R² among the terms, averaging over the orders in which they can enter.

    **Examples**

    ```
    betahat importance example:marketing "sales ~ TV * radio + newspaper"
    ```
    """
    out.show(bh.importance(model.fit(formula, data, reading), seed=seed))


def power(
    data: DataPath,
    formula: FormulaText,
    /,
    *effect: Annotated[
        str, Parameter(help="Coefficients, each with the least value that matters: `TV=0.01`.")
    ],
    n: Annotated[
        list[int] | None,
        Parameter(name="--n", help="Give the power with so many rows.", consume_multiple=True),
    ] = None,
    target: Annotated[
        list[float] | None,
        Parameter(help="Give the rows for this power; by default 0.8.", consume_multiple=True),
    ] = None,
    alpha: Annotated[float, Parameter(help="The size of the test.")] = 0.05,
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""The power of another study like this one, or the rows that it needs.

    **Examples**

    ```
    betahat power example:marketing "sales ~ TV + radio + newspaper" \
        newspaper=0.02
    betahat power example:penguins "body_mass_g ~ species + sex" \
        species=100,200 --n 50 100 200
    ```
    """
    if not effect:
        raise bh.BetahatError("After the formula, give the effect that matters, such as TV=0.01.")
    values, fit = named_numbers(effect), model.fit(formula, data, reading)
    out.show(bh.power(fit, values, n=n, target=target, alpha=alpha))


def calibrate(
    data: DataPath,
    formula: FormulaText,
    /,
    *y: Annotated[float, Parameter(help="New observations of the response.")],
    variable: Annotated[
        str | None, Parameter(help="The predictor to find, if several are numeric.")
    ] = None,
    at: At = None,
    interval: Annotated[
        Literal["prediction", "confidence"] | None,
        Parameter(help="Whether a response is one observation, as by default, or a mean."),
    ] = None,
    within: Annotated[
        tuple[float, float] | None, Parameter(help="The least and greatest values to search.")
    ] = None,
    scale: Scale = None,
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Find the value of a predictor that a new response points to.

    **Examples**

    ```
    betahat calibrate example:penguins "body_mass_g ~ flipper_length_mm + sex" \
        4000 5000 --at sex=female
    ```
    """
    if not y:
        raise bh.BetahatError("After the formula, give the new observation of the response.")
    fit = model.fit(formula, data, reading)
    out.show(
        bh.calibrate(
            fit,
            y,
            variable=variable,
            at=single_values(at, fit.design),
            interval=interval,
            within=within,
            scale=scale,
            level=model.level,
        )
    )
