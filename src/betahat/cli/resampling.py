"""The command `bootstrap`."""

from __future__ import annotations

from typing import Annotated, Literal

from cyclopts import Parameter

import betahat as bh
from betahat.cli.options import DataPath, FormulaText, Model, Seed
from betahat.cli.output import Output
from betahat.cli.reading import Reading


def bootstrap(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    reps: Annotated[int, Parameter(help="The number of replicates.")] = 2000,
    method: Annotated[
        Literal["pairs", "residual", "wild"],
        Parameter(help="Draw rows, draw residuals, or flip the residuals' signs."),
    ] = "pairs",
    interval: Annotated[
        Literal["percentile", "bca", "studentized"], Parameter(help="The kind of interval.")
    ] = "percentile",
    seed: Seed = 0,
    model: Model = Model(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Resample the data for standard errors and intervals. With `--cluster`, by whole groups.

    **Examples**

    ```
    betahat bootstrap example:marketing "sales ~ TV + radio"
    betahat bootstrap example:marketing "sales ~ TV + radio" --method wild --interval studentized
    ```
    """
    fit = model.fit(formula, data, reading)
    out.show(bh.bootstrap(fit, reps=reps, method=method, interval=interval, seed=seed))
