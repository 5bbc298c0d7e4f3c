"""The command `optimize`."""

from __future__ import annotations

from typing import Annotated

from cyclopts import Parameter

import betahat as bh
from betahat.cli.options import DataPath, FormulaText, Model, Scale, Words, assignments
from betahat.cli.output import Output
from betahat.cli.reading import Reading


def optimize(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    over: Annotated[list[str], Parameter(help="The amounts to choose.", consume_multiple=True)],
    total: Annotated[float | None, Parameter(help="What they must add up to.")] = None,
    objective: Annotated[
        str | None, Parameter(help='What to maximise, if not the response: `"20*sales - TV"`.')
    ] = None,
    minimize: Annotated[bool, Parameter(help="Find the smallest value instead.")] = False,
    bounds: Annotated[Words, Parameter(help="Least and greatest: `TV=10,80 radio=5,inf`.")] = None,
    at: Annotated[Words, Parameter(help="Values of other predictors: `region=West`.")] = None,
    extrapolate: Annotated[bool, Parameter(help="Allow answers beyond the data.")] = False,
    scale: Scale = "model",
    model: Model = Model(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Split a budget, or choose a setting, for the best response.

    **Examples**

    ```
    betahat optimize example:marketing "sales ~ sqrt(TV) * radio" --over TV radio --total 100
    betahat optimize example:marketing "sales ~ sqrt(TV)" --over TV --objective "20*sales - TV"
    ```
    """
    best = bh.optimize(
        model.fit(formula, data, reading),
        over=over,
        total=total,
        objective=objective,
        minimize=minimize,
        bounds=assignments(bounds),
        at=assignments(at),
        extrapolate=extrapolate,
        level=model.level,
        scale=scale,
    )
    out.show(best)
