"""The commands `test` and `compare`, which also take saved fits and printouts."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import betahat as bh
from betahat.cli import inputs
from betahat.cli.options import AnyModel, Words, assignments
from betahat.cli.output import Output
from betahat.cli.reading import Reading
from betahat.errors import BetahatError
from betahat.questions.two_groups import compare_by

_LONGEST_PRINTOUT = 2**22

Means = Annotated[
    list[str] | None,
    Parameter(help="For printouts with one predictor, its mean in each: `age=9.5,13.5`."),
]


def test(
    data: Annotated[
        str,
        Parameter(
            help="A data file; or, with no formula, a saved fit or a file with a printout.",
            allow_leading_hyphen=True,
        ),
    ],
    /,
    *arguments: Annotated[
        str, Parameter(help='The formula, then constraints such as `"TV = 2*radio"`.')
    ],
    alternative: Annotated[
        Literal["two-sided", "greater", "less"],
        Parameter(help="For one constraint, how its left side compares with its right if false."),
    ] = "two-sided",
    estimate: Annotated[
        list[str] | None,
        Parameter(help="Estimate an expression, such as `radio / TV`.", allow_leading_hyphen=True),
    ] = None,
    intervals: Annotated[
        Literal["none", "bonferroni", "holm", "scheffe"] | None,
        Parameter(help="Give intervals for the coefficients, with this adjustment."),
    ] = None,
    standardize: Annotated[
        bool, Parameter(help="Give the intervals in standard deviations of the variables.")
    ] = False,
    profile: Annotated[bool, Parameter(help="Give likelihood-ratio intervals.")] = False,
    ratios: Annotated[
        bool, Parameter(help="Give intervals for odds or rate ratios.", alias="--exponentiate")
    ] = False,
    region: Annotated[bool, Parameter(help="Give the joint confidence region of --terms.")] = False,
    terms: Annotated[Words, Parameter(help="The coefficients for --intervals or --region.")] = None,
    means: Means = None,
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Test linear hypotheses, or estimate functions and families of coefficients.

    **Examples**

    ```
    betahat test example:marketing "sales ~ TV + radio + newspaper" "TV = 2*radio"
    betahat test example:marketing "sales ~ TV + radio" "radio = TV" \
        --alternative greater
    betahat test example:marketing "sales ~ TV + radio" --estimate "radio / TV"
    betahat test example:marketing "sales ~ TV + radio + newspaper" \
        --intervals holm
    betahat test example:marketing "sales ~ TV + radio" --region --terms TV radio
    ```
    """
    has_formula = bool(arguments) and "~" in arguments[0]
    constraints = arguments[has_formula:]
    intervals = intervals or ("none" if standardize or profile or ratios else None)
    if sum(map(bool, (constraints, estimate, intervals, region))) != 1:
        raise BetahatError(
            'Give one of: constraints such as "TV = 2*radio", --estimate, --intervals or --region.'
        )
    if (region and not terms) or (terms and not (region or intervals)):
        raise BetahatError("--terms goes with --intervals, or with --region, which needs it.")
    if alternative != "two-sided" and not constraints:
        raise BetahatError("--alternative goes with a constraint.")
    if has_formula:
        fit = _fitted(arguments[0], data, means, model, reading)
    else:
        (fit,) = _stored([data], means, model)
    if estimate:
        out.show(bh.estimate(fit, estimate, level=model.level))
    elif intervals:
        options: dict[str, Any] = {"method": "profile" if profile else "wald", "adjust": intervals}
        options |= {"exponentiate": ratios, "standardize": standardize}
        out.show(bh.intervals(fit, terms=terms, level=model.level, **options))
    elif terms:
        out.show(bh.confidence_region(fit, terms, level=model.level))
    else:
        out.show(bh.hypothesis(fit, *constraints, alternative=alternative, level=model.level))


def compare(
    data: Annotated[
        str,
        Parameter(
            help="A data file; or the first group's printout or saved fit.",
            allow_leading_hyphen=True,
        ),
    ],
    reduced: Annotated[
        str, Parameter(help="The smaller model's formula; or the second group's printout or fit.")
    ],
    full: Annotated[
        str | None, Parameter(help='The larger model, in which `.` is the smaller: `". ~ . + z"`.')
    ] = None,
    /,
    *,
    common_rows: Annotated[bool, Parameter(help="Use only the rows that both models can.")] = False,
    by: Annotated[
        str | None, Parameter(help="Compare one model between the two groups of this column.")
    ] = None,
    terms: Annotated[Words, Parameter(help="For two groups, the coefficients to compare.")] = None,
    means: Means = None,
    model: AnyModel = AnyModel(),
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    r"""Compare two nested models, or one model in two groups.

    Two groups may also be two files, each a saved fit or a printout from R or statsmodels:
    `betahat compare men.txt women.txt --means age=41.2,39.8`.

    **Examples**

    ```
    betahat compare example:marketing "sales ~ TV" \
        "sales ~ TV + radio + newspaper"
    betahat compare example:penguins "body_mass_g ~ species" ". ~ . + sex" \
        --common-rows
    betahat compare example:penguins "body_mass_g ~ flipper_length_mm" --by sex
    ```
    """
    stored = "~" not in reduced or Path(reduced[:200]).is_file()
    if sum(map(bool, (full, by, stored))) != 1:
        raise BetahatError(
            "Give data and two formulas; or data, a formula and --by; or two printouts' files."
        )
    if terms if full else common_rows:
        raise BetahatError("--common-rows is for two formulas, and --terms for two groups.")
    if stored:
        a, b = _stored([data, reduced], means, model)
        return out.show(bh.compare_groups(a, b, terms=terms, level=model.level))
    first = _fitted(reduced, data, means, model, reading)
    if by:
        return out.show(compare_by(first, by, terms))
    source = first.require_rows("`compare`").source
    relative = str(full).lstrip().startswith((".", "~"))
    second = first.update(full) if relative else model.fit_to(str(full), source)
    return out.show(bh.compare(first, second, common_rows=common_rows))


def _fitted(
    formula: str, data: str, means: list[str] | None, model: AnyModel, reading: Reading
) -> bh.Fit:
    if means:
        raise BetahatError("--means is for printouts, which take no formula.")
    return model.fit(formula, data, reading)


def _stored(paths: list[str], means: list[str] | None, model: AnyModel) -> list[bh.Fit]:
    """Saved fits, or printouts with each one's share of `means`."""
    if replace(model, level=AnyModel.level) != AnyModel():
        raise BetahatError("Options such as --cov and --subset need data and a formula.")
    given = assignments(means, None)
    if any(len(values) != len(paths) for values in given.values()):
        raise BetahatError(f"--means needs one value for each printout, {len(paths)} in all.")
    return [
        _stored_fit(path, {name: values[place] for name, values in given.items()})
        for place, path in enumerate(paths)
    ]


def _stored_fit(path: str, means: dict[str, Any]) -> bh.Fit:
    if path.startswith("example:") or Path(path).suffix.lower() in (".csv", ".tsv", ".parquet"):
        raise BetahatError(f'Give a formula, such as "y ~ x", after the data `{path}`.')
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
        raw = file.read(_LONGEST_PRINTOUT)
    inputs.append(path)
    if raw.lstrip().startswith(b"{"):
        return bh.load(path)
    # PowerShell redirects to UTF-16. In other encodings only the stars' legend is not ASCII.
    encoding = "utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
    return bh.from_summary(raw.decode(encoding, "replace"), means=means)
