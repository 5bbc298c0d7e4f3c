"""The command `means`, which also reaches contrasts and slopes."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from cyclopts import Parameter

import betahat as bh
from betahat.cli.options import DataPath, FormulaText, Model, Scale, assignments
from betahat.cli.output import Output
from betahat.cli.reading import Reading
from betahat.errors import BetahatError


def means(
    data: DataPath,
    formula: FormulaText,
    term: Annotated[
        str | None, Parameter(help="The factor whose levels are wanted, or several as `a:b`.")
    ] = None,
    /,
    *,
    by: Annotated[list[str] | None, Parameter(help="Repeat for each level of this.")] = None,
    at: Annotated[
        list[str] | None,
        Parameter(help="Values for predictors: `TV=100 radio=20,40`.", consume_multiple=True),
    ] = None,
    contrasts: Annotated[bool, Parameter(help="Compare every pair of levels.")] = False,
    versus: Annotated[str | None, Parameter(help="Compare each level with this one.")] = None,
    adjust: Annotated[
        Literal["tukey", "sidak", "bonferroni", "holm", "scheffe", "none"] | None,
        Parameter(help="How to allow for several comparisons; Tukey's method by default."),
    ] = None,
    slope: Annotated[
        str | None, Parameter(help="Give the slope on this predictor in place of the mean.")
    ] = None,
    average: Annotated[
        Literal["equal", "proportional"],
        Parameter(help="Weigh other factors' levels alike, or as the data do."),
    ] = "equal",
    scale: Scale = "model",
    model: Model = Model(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Adjusted means of groups, their differences, and slopes.

    **Examples**

    ```
    betahat means example:penguins "body_mass_g ~ species * sex" species --by sex
    betahat means example:penguins "body_mass_g ~ species + sex" species --contrasts
    betahat means example:penguins "bill_depth_mm ~ bill_length_mm * species" species --slope bill_length_mm
    betahat means example:marketing "sales ~ TV * radio" --slope TV --at radio=10,40
    ```
    """  # noqa: E501
    compare = contrasts or versus is not None or adjust is not None
    if term is None and (compare or slope is None):
        raise BetahatError("Name the factor after the formula, or ask for a slope with --slope.")
    options: dict[str, Any] = {"at": assignments(at), "weights": average, "scale": scale}
    options |= {"level": model.level, "by": by}
    fit = model.fit(formula, data, reading)
    if term and compare:
        options |= {"adjust": adjust or "tukey", "versus": versus, "slope": slope}
        out.show(bh.contrasts(fit, term, **options))
    elif slope is not None:
        options["by"] = [*(term.split(":") if term else ()), *(by or ())]
        out.show(bh.slopes(fit, slope, **options))
    else:
        out.show(bh.means(fit, term or (), **options))
