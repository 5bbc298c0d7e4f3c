"""A fit's predictors taken together, in words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from betahat.fit.capabilities import LeastSquares
from betahat.fit.fit import Fit
from betahat.questions.outcome import Outcome
from betahat.questions.phrasing import explained, sentence
from betahat.wording import amount, listing, number, percent


def overall_sentences(
    fit: Fit, names: Sequence[str], outcome: Outcome, *, tested: bool = True
) -> tuple[str, ...]:
    """The overall test if `tested`, R² and the groups' spread. `names` are all the predictors."""
    return (*_of_predictors(fit, names, outcome, tested), *_of_groups(fit, outcome))


def _of_groups(fit: Fit, outcome: Outcome) -> Iterator[str]:
    if not (multilevel := fit.multilevel):
        return
    for factor in multilevel.factors:
        groups = f"the {len(factor.labels):,} groups of `{factor.name}`"
        if not factor.sd:
            yield sentence(f"{groups} differ by no more than chance would make them")
            continue
        beyond = "beyond what the predictors explain" if fit.df_model else ""
        yield sentence(
            beyond,
            f"{groups} differ: in {outcome.name}, a group typically lies "
            f"{_distance(outcome, factor.sd)} from the average",
        )
        for name, sd in factor.slopes.items():
            yield sentence(
                f"the coefficient of `{name}` varies between them too, with a standard deviation "
                f"of {amount(sd, 3)}"
            )
    between = sum(factor.sd**2 for factor in multilevel.factors)
    share = percent(round(between / (between + multilevel.within**2), 2))
    yield sentence(
        f"a row typically lies {_distance(outcome, multilevel.within)} from its group's own value",
        f"so the groups account for {share} of the variation that the predictors leave",
    )


def _of_predictors(
    fit: Fit, names: Sequence[str], outcome: Outcome, tested: bool
) -> tuple[str, ...]:
    if fit.constant_response:
        return (f"`{fit.design.response}` never varies, so there is nothing to explain.",)
    if not (fit.df_model and fit.df_resid):
        return ()
    if fit.constant is None:
        assumed = f"that `{fit.design.response}` averages zero"
        if fit.link.generalized:
            assumed = f"a mean of {amount(fit.link.mean(np.zeros(1))[0])}"
        return (
            f"The model has no intercept, so it assumes {assumed} where every term is zero. "
            "What follows rests on that.",
        )
    said = [_association(fit, list(dict.fromkeys(names)), outcome)] if tested else []
    if (squares := fit.least_squares) and not squares.whitened and squares.r2 >= 0:
        said.append(_share(fit, squares, outcome))
    return tuple(said)


def overall_unclear(fit: Fit, level: float) -> bool:
    """Whether the overall test does not show an association at this level."""
    return fit.constant is not None and fit.f_test.p_value >= 1 - level


def _association(fit: Fit, names: Sequence[str], outcome: Outcome) -> str:
    test, several = fit.f_test, len(names) > 1
    if math.isnan(test.p_value):
        source = "The data allow no" if fit.unrounded else "The summary gives no"
        return f"{source} test of all the predictors at once."
    # To name several would seem to say that each of them is associated.
    who = f"the {len(names):,} predictors" if several else listing(names)
    claim = f"{'are' if several else 'is'} associated with {outcome.name}: chance alone"
    pattern = f"a pattern this strong ({test.summary})"
    if overall_unclear(fit, outcome.level):
        who += ", taken together," if several else ""
        return sentence(f"the data do not show clearly whether {who} {claim} could give {pattern}")
    together = "taken together" if several else ""
    return sentence(together, f"{who} {claim} would rarely give {pattern}")


def _share(fit: Fit, squares: LeastSquares, outcome: Outcome) -> str:
    weighted = squares.weighted
    response = f"`{fit.design.response}`" if fit.design.response else "the response"
    variation = "weighted variation" if weighted else "variation"
    text = f"the model accounts for {explained(squares.r2)} of the {variation} in {response}"
    if squares.demeaned:
        within = explained(squares.explained / (squares.explained + squares.rss))
        text = f"the terms account for {within} of the {variation} in {response} that the absorbed "
        return sentence(f"{text}effects leave ({explained(squares.r2)} of all of it, with them)")
    if fit.design.formula.offsets:
        text += " beyond the offset"
    if squares.r2 - squares.adj_r2 > 0.05:
        text += f" ({100 * max(squares.adj_r2, 0):.1f}% allowing for its number of coefficients)"
    if weighted or outcome.chance or squares.r2 > 1 - 1e-14 or not squares.sigma > 0:
        return sentence(text)
    size = _distance(outcome, squares.sigma)
    return sentence(text, f"and typically misses a row's value by about {size}")


def _distance(outcome: Outcome, sd: float) -> str:
    """A standard deviation on the model's scale, in the response's own units."""
    size = abs(outcome.factor) * sd
    if outcome.logged:
        return f"a factor of {1 + float(number(math.expm1(min(size, 700)), 2)):g}"
    return amount(size, 3) + outcome.unit
