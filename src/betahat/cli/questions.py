"""The commands `explain` and `what-if`."""

from __future__ import annotations

from typing import Annotated, Any

from cyclopts import Parameter

import betahat as bh
from betahat.cli.options import (
    DataPath,
    FormulaText,
    Model,
    Scale,
    Words,
    assignments,
    single_values,
)
from betahat.cli.output import Output
from betahat.cli.reading import Reading
from betahat.errors import BetahatError


def explain(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    focus: Annotated[
        list[str] | None, Parameter(help="Describe only these predictors.", consume_multiple=True)
    ] = None,
    model: Model = Model(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Say what a model finds, in sentences.

    **Examples**

    ```
    betahat explain example:marketing "sales ~ TV + radio + newspaper"
    betahat explain example:penguins "log(body_mass_g) ~ species * sex" --focus sex
    ```
    """
    out.show(bh.explain(model.fit(formula, data, reading), focus=focus))


def what_if(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    add: Annotated[
        Words, Parameter(help="Amounts to add: `TV=20 radio=-5`.", alias="--change")
    ] = None,
    times: Annotated[Words, Parameter(help="Multiples: `TV=1.1`.")] = None,
    start: Annotated[Words, Parameter(help="Values to start from: `sex=female`.")] = None,
    to: Annotated[Words, Parameter(help="Values to go to: `sex=male`.")] = None,
    at: Annotated[Words, Parameter(help="Values to set first: `TV=50 radio=10,30`.")] = None,
    by: Annotated[list[str] | None, Parameter(help="Average within each group of this.")] = None,
    scale: Scale = "model",
    model: Model = Model(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Estimate how the response changes when predictors do.

    **Examples**

    ```
    betahat what-if example:marketing "sales ~ TV * radio" --add TV=20
    betahat what-if example:marketing "sales ~ sqrt(TV) * radio" --times TV=1.1 --by region
    betahat what-if example:penguins "body_mass_g ~ species * sex" --start sex=female --to sex=male
    ```
    """
    if not (add or times or to):
        raise BetahatError("Say what changes, with --add TV=20, --times TV=1.1 or --to sex=male.")
    change = single_values(add)
    options: dict[str, Any] = {
        "times": single_values(times),
        "start": single_values(start),
        "to": single_values(to),
    }
    options |= {"at": assignments(at), "by": by, "scale": scale, "level": model.level}
    out.show(bh.what_if(model.fit(formula, data, reading), change, **options))
