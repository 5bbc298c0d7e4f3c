"""The commands `anova`, `means` and `bootstrap`."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from cyclopts import Parameter

import betahat as bh
from betahat.cli.naming import named_numbers
from betahat.cli.options import (
    AnyModel,
    At,
    DataPath,
    FormulaText,
    ResampledModel,
    Scale,
    Seed,
    Words,
    assignments,
)
from betahat.cli.output import Output
from betahat.cli.reading import Reading
from betahat.errors import BetahatError


def anova(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    type: Annotated[
        Literal["1", "2", "3", "overall"],
        Parameter(
            help="1: each term after the earlier ones. 2: after all that do not contain it. "
            "3: after all the others. overall: all the terms together."
        ),
    ] = "2",
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Test each term of a model as a whole.

    **Examples**

    ```
    betahat anova example:penguins "body_mass_g ~ species * sex"
    betahat anova example:penguins "body_mass_g ~ species * sex" \
        --type 3 --cov HC3
    ```
    """
    out.show(bh.anova(model.fit(formula, data, reading), type))


def means(
    data: DataPath,
    formula: FormulaText,
    term: Annotated[
        str | None, Parameter(help="The factor whose levels are wanted, or several as `a:b`.")
    ] = None,
    /,
    *,
    by: Annotated[
        list[str] | None,
        Parameter(help="Repeat for each level of this. Give it again for another."),
    ] = None,
    at: At = None,
    contrasts: Annotated[bool, Parameter(help="Compare every pair of levels.")] = False,
    versus: Annotated[str | None, Parameter(help="Compare each level with this one.")] = None,
    custom: Annotated[
        Words,
        Parameter(help="Your own contrasts, with a weight for each level: `low=1,-0.5,-0.5`."),
    ] = None,
    trend: Annotated[bool, Parameter(help="Test for trends along the levels.")] = False,
    interaction: Annotated[
        bool, Parameter(help="For `a:b`, give the differences of differences.")
    ] = False,
    letters: Annotated[
        bool, Parameter(help="Mark the means with letters, shared unless they differ.")
    ] = False,
    adjust: Annotated[
        Literal["tukey", "dunnett", "sidak", "bonferroni", "holm", "scheffe", "none"] | None,
        Parameter(help="How to allow for several comparisons; for pairs, Tukey's by default."),
    ] = None,
    slope: Annotated[
        str | None, Parameter(help="Give the slope on this predictor in place of the mean.")
    ] = None,
    average: Annotated[
        Literal["equal", "proportional", "observed"],
        Parameter(help="Weigh other factors' levels alike or as the data do, or average the rows."),
    ] = "equal",
    scale: Scale = None,
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Adjusted means of groups, their differences, and slopes.

    **Examples**

    ```
    betahat means example:penguins "body_mass_g ~ species * sex" species --by sex
    betahat means example:penguins "body_mass_g ~ species + sex" species \
        --contrasts
    betahat means example:penguins "bill_depth_mm ~ bill_length_mm * species" \
        species --slope bill_length_mm
    betahat means example:marketing "sales ~ TV * radio" \
        --slope TV --at radio=10,40
    ```
    """
    compare = any((contrasts, custom, trend, interaction, adjust)) or versus is not None
    if letters and (compare or slope is not None):
        raise BetahatError("--letters marks the means themselves. Leave out the other comparisons.")
    if term is None and (compare or slope is None):
        raise BetahatError("Name the factor after the formula, or ask for a slope with --slope.")
    fit = model.fit(formula, data, reading)
    options: dict[str, Any] = {"at": assignments(at, fit.design), "by": by}
    options |= {"weights": average, "scale": scale, "level": model.level}
    if term and compare:
        options |= {"adjust": adjust, "versus": versus, "slope": slope, "trend": trend}
        own = named_numbers(custom) if custom else None
        out.show(bh.contrasts(fit, term, custom=own, interaction=interaction, **options))
    elif slope is not None:
        options["by"] = [*(term.split(":") if term else ()), *(by or ())]
        out.show(bh.slopes(fit, slope, **options))
    else:
        out.show(bh.means(fit, term or (), letters=letters, **options))


def bootstrap(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    reps: Annotated[int, Parameter(help="The number of replicates.")] = 2000,
    method: Annotated[
        Literal["pairs", "residual", "wild", "parametric"],
        Parameter(help="Draw rows, draw residuals, or flip the residuals' signs."),
    ] = "pairs",
    interval: Annotated[
        Literal["percentile", "expanded", "bca", "studentized"] | None,
        Parameter(help="The kind of interval. By default percentile, unless the units are few."),
    ] = None,
    seed: Seed = 0,
    model: ResampledModel = ResampledModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Resample the data for standard errors and intervals. With `--cluster`, by whole groups.

    **Examples**

    ```
    betahat bootstrap example:marketing "sales ~ TV + radio"
    betahat bootstrap example:marketing "sales ~ TV + radio" \
        --method wild --interval studentized
    ```
    """
    fit = model.fit(formula, data, reading)
    out.show(bh.bootstrap(fit, reps=reps, method=method, interval=interval, seed=seed))
