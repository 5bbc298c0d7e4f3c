"""The commands `table` and `report`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

import betahat as bh
from betahat.cli.opening import inputs
from betahat.cli.options import DataPath, Model, Words, assignments, single_values
from betahat.cli.output import Output
from betahat.cli.reading import Reading
from betahat.data.write import check_not_input
from betahat.errors import BetahatError


def table(
    data: DataPath,
    /,
    *models: Annotated[str, Parameter(help="Formulas in quotes, or fits stored by `--save`.")],
    names: Annotated[Words, Parameter(help="A heading for each model.")] = None,
    terms: Annotated[Words, Parameter(help="The terms or coefficients to show, in order.")] = None,
    labels: Annotated[Words, Parameter(help='What to call them: `"TV=TV budget"`.')] = None,
    show: Annotated[
        Literal["se", "ci", "t", "p", "none"], Parameter(help="What goes under each estimate.")
    ] = "se",
    stars: Annotated[bool, Parameter(help="Mark p-values below 0.05, 0.01 and 0.001.")] = False,
    statistics: Annotated[
        Words, Parameter(help="The rows at the foot, from n r2 adj_r2 sigma loglik aic bic.")
    ] = None,
    digits: Annotated[int, Parameter(help="The significant digits of an estimate.")] = 3,
    format: Annotated[
        Literal["text", "markdown", "html", "latex"] | None,
        Parameter(help="By default text, or as the output's suffix says: .md, .html or .tex."),
    ] = None,
    model: Model = Model(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Set models side by side, as a paper would. Stored fits need no data.

    **Examples**

    ```
    betahat table example:marketing "sales ~ TV" "sales ~ TV + radio" "sales ~ TV * radio" --stars
    betahat table example:penguins "body_mass_g ~ sex" "body_mass_g ~ sex + species" -o table.tex
    ```
    """
    from betahat.present.side_by_side import FORMATS

    options: dict[str, Any] = {"names": names, "terms": terms, "labels": _labels(labels or ())}
    options |= {"statistics": statistics} if statistics else {}
    fits = _fits(data, models, model, reading)
    result = bh.side_by_side(*fits, show=show, stars=stars, digits=digits, **options)
    if out.json or (out.output and not format and out.output.suffix.lower() not in FORMATS):
        out.show(result)
        return
    out.draw(result)
    if out.output:
        check_not_input(out.output, inputs)
        result.save(out.output, format)
    else:
        print(result.render(format or "text"))


@Parameter(name="*", group=Group("Questions", sort_key=0))
@dataclass(frozen=True)
class Questions:
    """A what-if and an optimum for a report, as the commands `what-if` and `optimize` take them."""

    add: Annotated[Words, Parameter(alias="--change")] = None
    """What if these amounts are added: `TV=20`."""
    times: Words = None
    """What if these are multiplied: `TV=1.1`."""
    start: Words = None
    """For the what-if, values to start from: `sex=female`."""
    to: Words = None
    """What if these take new values: `sex=male`."""
    by: list[str] | None = None
    """Give the what-if for each group of this."""
    over: Words = None
    """Find the best amounts of these."""
    total: float | None = None
    """What the amounts must add up to."""
    objective: str | None = None
    """What to maximise, if not the response: `"20*sales - TV"`."""
    minimize: bool = False
    """Find the smallest value instead."""
    bounds: Words = None
    """Least and greatest amounts: `TV=10,80`."""
    extrapolate: bool = False
    """Allow amounts beyond the data."""
    scale: Literal["model", "response"] = "model"
    """The what-if's scale, for a transformed response."""

    def what_if(self, fit: bh.Fit) -> Any:
        if not (self.add or self.times or self.to):
            if self.start or self.by:
                raise BetahatError("--start and --by need a change: --add, --times or --to.")
            return None
        moves: dict[str, Any] = {
            n: single_values(getattr(self, n)) for n in ("times", "start", "to")
        }
        return bh.what_if(
            fit, single_values(self.add), **moves, by=self.by, scale=self.scale, level=fit.level
        )

    def optimum(self) -> dict[str, Any] | None:
        names = ("over", "total", "objective", "minimize", "extrapolate")
        options = {name: getattr(self, name) for name in names}
        if self.over:
            return options | {"bounds": assignments(self.bounds)}
        if any(options.values()) or self.bounds or self.total == 0:
            raise BetahatError("Say which amounts to choose, such as --over TV radio.")
        return None


def report(
    data: DataPath,
    formula: Annotated[
        str | None, Parameter(help="The model, in quotes. Leave it out if DATA is a stored fit.")
    ] = None,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o", help="The page to write.")] = Path("report.html"),
    focus: Annotated[Words, Parameter(help="Describe and draw only these predictors.")] = None,
    title: Annotated[str | None, Parameter(help="The page's heading.")] = None,
    subtitle: Annotated[str | None, Parameter(help="A line beneath the heading.")] = None,
    as_json: Annotated[
        bool, Parameter(name="--json", help="Say what was written in JSON.")
    ] = False,
    questions: Questions = Questions(),
    model: Model = Model(),
    reading: Reading = Reading(),
) -> None:
    """Write one HTML page for a client: findings, plots, tables, checks and the method.

    **Examples**

    ```
    betahat report example:penguins "body_mass_g ~ species + sex" --to sex=male -o penguins.html
    betahat report example:marketing "sales ~ sqrt(TV) * radio" --over TV radio --total 100
    ```
    """
    optimum = questions.optimum()
    (fit,) = _fits(data, [formula] if formula else [], model, reading)
    check_not_input(output, inputs)
    options: dict[str, Any] = {"focus": focus, "title": title, "subtitle": subtitle}
    page = bh.report(fit, output, what_if=questions.what_if(fit), optimum=optimum, **options)
    print(json.dumps(page.to_dict(), indent=2) if as_json else page)


def _fits(data: str, models: Sequence[str], model: Model, reading: Reading) -> list[bh.Fit]:
    """A fit for each formula or stored fit. If none is a formula, `data` is a stored fit too."""
    if all(map(_is_stored, models)):
        if not _is_stored(data):
            raise BetahatError('Give a formula after the data, in quotes: "y ~ x".')
        if model != Model():
            raise BetahatError("A stored fit keeps the options it was made with. Leave them out.")
        return [_load(path) for path in (data, *models)]
    source = reading.open(data)  # once, since standard input cannot be read again
    return [_load(m) if _is_stored(m) else bh.lm(m, source, **vars(model)) for m in models]


def _is_stored(argument: str) -> bool:
    return argument.lower().endswith(".json")


def _load(path: str) -> bh.Fit:
    inputs.append(path)
    return bh.load(path)


def _labels(pairs: Sequence[str]) -> dict[str, str]:
    """`NAME=LABEL` arguments, cut at the last `=`: a name such as `ns(x, df=3)` has its own."""
    for pair in pairs:
        if "=" not in pair:
            raise BetahatError(f'`{pair}` should be a name and its label, such as "TV=TV budget".')
    return {name.strip(): label for name, _, label in (pair.rpartition("=") for pair in pairs)}
