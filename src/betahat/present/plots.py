"""A figure for any result. Matplotlib is imported only when one is drawn."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from betahat.data.write import PathLike, atomic
from betahat.errors import BetahatError, check_choice
from betahat.fit.fit import Fit
from betahat.inference.differences import event_studies
from betahat.notes import option
from betahat.questions.vocabulary import ByName, Vocabulary
from betahat.results import Result, Test
from betahat.wording import listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = ("png", "svg", "pdf")

_ESTIMATES = {"estimates": "estimates:estimates"}

# For each class of result, its kinds of plot and the function in `drawing` for each. The first is
# the default. Classes go by name, so that drawing one result does not import every other.
_KINDS: dict[str, dict[str, str]] = {
    "Fit": {
        "fit": "effects:data_and_fit",
        "residuals": "residuals:four_plots",
        "added_variable": "residuals:added_variable",
        "component_residual": "components:component_residual",
        "effects": "effects:effects",
        "interaction": "experiments:interaction",
        "coefficients": "estimates:coefficients",
        "observed": "residuals:observed",
        "event_study": "event_study:event_study",
    },
    "Prediction": {"predictions": "predictions:predictions"},
    "PathPrediction": {"predictions": "predictions:predictions"},
    "Test": {**_ESTIMATES, "distribution": "inference:null_distribution"},
    "LackOfFit": {"distribution": "inference:null_distribution"},
    "Marginal": {**_ESTIMATES, "interaction": "experiments:joined_means"},
    "Power": {"curve": "experiments:power_curve"},
    "Importance": {"shares": "experiments:shares"},
    "Calibration": {"band": "experiments:calibration"},
    "OneSidedTest": _ESTIMATES,
    "SideBySide": {"coefficients": "estimates:models"},
    "Anova": {"terms": "inference:anova"},
    "Region": {"ellipse": "inference:ellipse", **_ESTIMATES},
    "Bootstrap": {"draws": "inference:draws", **_ESTIMATES},
    "Influence": {"cooks_d": "diagnostics:cooks_d", "leverage": "diagnostics:leverage"},
    "Inflation": {"vif": "diagnostics:vif"},
    "Checks": {"checks": "diagnostics:checks"},
    "BoxCox": {"profile": "remedies:profile"},
    "QuantileFits": {"coefficients": "remedies:coefficients", "lines": "remedies:lines"},
    "Selection": {"criterion": "selection:criterion", "criteria": "selection:criteria"},
    "Validation": {"folds": "selection:folds"},
    "Ranking": {"ranking": "selection:ranking"},
    "Score": {"errors": "selection:score"},
    "PenaltyPath": {"path": "penalized:path", "validation": "penalized:validation"},
    "Exploration": {
        "pairs": "exploration:pairs",
        "correlations": "exploration:correlations",
        "missing": "exploration:missing",
    },
    "Optimum": {"surface": "optimum:surface", "allocation": "optimum:allocation"},
    "Adjustment": {"estimates": "causal:adjustment"},
    "TreatmentEffect": {"balance": "causal:balance", "overlap": "causal:overlap", **_ESTIMATES},
    "Sensitivity": {"contours": "causal:contours"},
    "Simulation": {
        "draws": "theory:draws",
        "coverage": "theory:coverage",
        "prediction": "theory:prediction",
    },
    "OmittedBias": {"bias": "theory:bias"},
    "Projection": {"triangle": "theory:triangle"},
    "MultivariateNormal": {"density": "theory:normal"},
    "QuadraticForm": {"density": "theory:quadratic_form"},
    "EffectsByGroup": {"group_effects": "groups:effects"},
}


def plot(
    result: Result,
    kind: str | None = None,
    *,
    labels: ByName = None,
    units: ByName = None,
    **options: Any,
) -> Figure:
    """Draw a result. The figure shows in a notebook, and `.savefig("name.png")` writes it.

    Args:
        result: What any function of betahat returned.
        kind: Which of the result's plots. For a fit: "fit" (the data, the fit and both bands),
            "residuals", "added_variable", "component_residual", "effects", "interaction",
            "coefficients", "observed" or "event_study" (the default, if it is one); for a mixed
            model also "groups" and "group_effects"; for a generalised linear model also
            "calibration" and "roc". A kind that does not apply is an error that
            lists those that do.
        labels: What to call the variables, by name. For a fit, a Stata or SPSS file's labels are
            the default.
        units: What they are measured in, for the axes.
        options: `terms` chooses among the predictors or coefficients, and `level` sets the
            confidence level of a fit's bands. A fit's curves average the other factors over the
            data's own mix; `weights="equal"` weighs their levels alike. They are on the
            response's own scale, unless `scale="model"`.
    """
    vocabulary = Vocabulary.of(result if isinstance(result, Fit) else None, labels, units)
    return labelled_plot(result, kind, vocabulary, options)


def labelled_plot(
    result: Result, kind: str | None, vocabulary: Vocabulary, options: Mapping[str, Any]
) -> Figure:
    """As `plot`, for a caller that has its `vocabulary` already."""
    from betahat.present.drawing import canvas, lettering

    known = _kinds(result)
    kind = _default(result, known) if kind is None else str(kind).replace("-", "_")
    kind = check_choice(option("kind", flag="--plot-kind"), kind, known)
    module, _, name = known[kind].partition(":")
    draw: Callable[..., canvas.Figure] = getattr(
        import_module(f"{__package__}.drawing.{module}"), name
    )
    allowed = list(inspect.signature(draw).parameters)[1:]
    if unknown := [each for each in options if each not in allowed]:
        takes = f"It takes {listing(allowed)}." if allowed else "Leave it out."
        raise BetahatError(f"The plot {kind!r} has no option `{unknown[0]}`. {takes}")
    figure = draw(result, **options)
    lettering.relabel(figure, vocabulary)
    lettering.find_glyphs(figure)
    return figure


def _kinds(result: Result) -> dict[str, str]:
    if not isinstance(result, Result):
        raise BetahatError(
            f"`plot` takes a result, such as that of `lm`, not a {type(result).__name__}. "
            "To draw a table's columns, plot `explore(data)`."
        )
    if isinstance(result, Test) and result.estimates is None:
        return {"distribution": _KINDS["Test"]["distribution"]}
    if isinstance(result, Fit):
        return _KINDS["Fit"] | dict(_by_capability(result))
    for ancestor in type(result).__mro__:
        if ancestor.__name__ in _KINDS:
            return _KINDS[ancestor.__name__]
    if {"term", "estimate", "conf_low", "conf_high"} <= set(result.table.columns):
        return _ESTIMATES
    raise BetahatError(f"A {type(result).__name__} has no plot. Its numbers are in `.table`.")


def _by_capability(fit: Fit) -> Iterator[tuple[str, str]]:
    """The plots that a fit's capabilities add, or draw in their own way."""
    if fit.distribution:
        yield "calibration", "calibration:calibration"
        if fit.distribution.chance:
            yield "roc", "calibration:roc"
    if fit.multilevel:
        yield "residuals", "groups:residuals"
        yield "groups", "groups:lines"
        yield "group_effects", "groups:effects_of_fit"
    if fit.discounts:
        yield "residuals", "remedies:discounted"
    if fit.link.quantile:
        yield "residuals", "remedies:shares_below"


def _default(result: Any, known: dict[str, str]) -> str:
    if "event_study" in known and any(event_studies(result)):
        return "event_study"
    if "fit" in known and (result.rows is None or not result.design.predictors):
        return "coefficients"
    if "ellipse" in known and len(result.terms) != 2:
        return "estimates"
    return next(iter(known))


def image_format(path: PathLike) -> str:
    """The format that a file's suffix names."""
    if (suffix := Path(path).suffix.lower()[1:]) not in FORMATS:
        raise BetahatError(
            f"Name the plot's file with .png, .svg or .pdf, not `{Path(path).name}`."
        )
    return suffix


def save(figure: Figure, path: PathLike) -> None:
    """Write a figure whole or not at all."""
    suffix = image_format(path)
    with atomic(path) as file:
        figure.savefig(file, format=suffix, dpi=150)
