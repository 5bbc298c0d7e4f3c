"""The commands `fit`, `predict` and `merge`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import betahat as bh
from betahat.cli.options import (
    AnyModel,
    Carried,
    DataPath,
    FormulaText,
    Level,
    Save,
    Scale,
    Subset,
    Words,
    assignments,
    number_or_text,
)
from betahat.cli.output import Output, stored
from betahat.cli.reading import Reading, load
from betahat.errors import BetahatError


def fit(
    data: DataPath,
    formula: FormulaText,
    /,
    *,
    profile: Annotated[
        bool, Parameter(help="Give the coefficients with likelihood-ratio intervals instead.")
    ] = False,
    ratios: Annotated[
        bool, Parameter(help="Give them as odds or rate ratios instead.", alias="--exponentiate")
    ] = False,
    effects: Annotated[bool, Parameter(help="Give the absorbed fixed effects instead.")] = False,
    save: Save = None,
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Fit a linear model, or with `--family` a generalised one, and print its summary.

    **Examples**

    ```
    betahat fit example:marketing "sales ~ TV + radio + newspaper"
    betahat fit example:penguins "body_mass_g ~ species * sex" --cov HC3 --json
    betahat fit example:marketing "sales ~ TV * radio" --save model.json
    betahat fit example:marketing "sales ~ TV | region" --effects
    betahat fit example:penguins "sex ~ body_mass_g + species" --family binomial
    betahat fit example:penguins "sex ~ bill_depth_mm" \
        --family binomial --method firth --profile --ratios
    ```
    """
    found = model.fit(formula, data, reading)
    stored(found, save)
    if effects:
        out.show(bh.group_effects(found))
    elif profile or ratios:
        method = "profile" if profile else "wald"
        out.show(bh.intervals(found, level=model.level, method=method, exponentiate=ratios))
    else:
        out.show(found)


def predict(
    model: Annotated[Path, Parameter(help="A fit stored by `--save`.")],
    data: Annotated[str | None, Parameter(help="The new rows.", allow_leading_hyphen=True)] = None,
    /,
    *,
    at: Annotated[Words, Parameter(help="Values in place of a file: `TV=100 radio=20,40`.")] = None,
    interval: Annotated[
        Literal["confidence", "prediction", "band"],
        Parameter(help="An interval for the mean, for one new observation, or for all the means."),
    ] = "confidence",
    level: Level = 0.95,
    scale: Scale = None,
    penalty: Annotated[
        str | None, Parameter(name="--lambda", help="For a penalised fit: min, 1se or a number.")
    ] = None,
    keep: Carried = None,
    subset: Subset = None,
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Predict from a saved fit.

    **Examples**

    ```
    betahat predict model.json --at TV=100 radio=20,40 --interval prediction
    betahat predict model.json example:marketing --keep market -o predictions.csv
    ```
    """
    if (data is None) == (at is None):
        raise BetahatError("Give either a file of new rows or values such as --at TV=100.")
    saved = load(model)
    given = assignments(at, saved.design)
    values = {name: items[0] if len(items) == 1 else items for name, items in given.items()}
    new = values if data is None else reading.open(data)
    options = {"level": level, "scale": scale, "keep": keep or list(values), "subset": subset}
    if penalty is not None:
        if isinstance(saved, bh.Fit):
            raise BetahatError("--lambda is for a fit by `lasso` or `ridge`. Leave it out.")
        options["at"] = number_or_text(penalty)
    wanted = None if interval == "confidence" else interval
    out.show(saved.predict(new, interval=wanted, output=out.table_file, **options), streamed=True)


def merge(
    *models: Annotated[Path, Parameter(help="Fits stored by `--save`.")],
    rows: Annotated[str | None, Parameter(help="A file of more rows to add.")] = None,
    save: Save = None,
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Merge fits made apart, or add rows to one, without the old rows.

    **Examples**

    ```
    betahat merge east.json west.json --save both.json
    betahat merge both.json --rows north.csv --save all.json
    ```
    """
    fits = [load(model) for model in models]
    result = fits[0] if rows and len(fits) == 1 else bh.merge(*fits)
    out.show(stored(bh.add_rows(result, reading.open(rows)) if rows else result, save))
