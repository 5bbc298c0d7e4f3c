"""A fit from a pasted summary, or from its numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from betahat.arrays import Array, Mask, frozen
from betahat.errors import BetahatError, check_count, check_fraction, suggestion, warn
from betahat.formula.design import Design
from betahat.inference.printed.fit import PartialFit, SummaryFit, VariancesOnly
from betahat.inference.printed.names import INTERCEPTS, printed_design
from betahat.inference.printed.parsing import Printed, read_printout
from betahat.linalg.factor import Factor
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution
from betahat.model.covariances.covariance import Covariance
from betahat.model.support import Support
from betahat.wording import listing, number

# How far two numbers may differ and still be roundings of the same one.
_ROUNDING = 0.02
_SMALLEST, _LARGEST = 1e-70, 1e70


def from_summary(
    text: str | None = None,
    *,
    coef: Mapping[str, float] | None = None,
    std_error: Mapping[str, float] | None = None,
    sigma: float | None = None,
    n: int | None = None,
    r2: float | None = None,
    means: Mapping[str, float] | None = None,
    vcov: Any = None,
    level: float = 0.95,
) -> SummaryFit:
    """A fit without rows, from R's or statsmodels' printed summary or from numbers.

    A summary is enough for anything about one coefficient at a time. Anything about several needs
    their covariance: `vcov`, or with one predictor its mean, since Cov(β̂₀, β̂₁) = −x̄·Var(β̂₁).
    A function that needs more than was given says so.

    Args:
        text: The printout. Numbers given beside it take the place of its own.
        coef: The estimates by name. The intercept is "Intercept", "(Intercept)" or "const".
        std_error: Their standard errors by name. `vcov` can stand in for them.
        sigma: The residual standard deviation.
        n: The number of rows.
        r2: R².
        means: With one predictor, its mean, by name.
        vcov: The estimates' covariance: a matrix in their order, or a table or mappings by name.
        level: The confidence level of the table's intervals.
    """
    if text is not None and not isinstance(text, str):
        if not hasattr(text, "as_text"):
            raise BetahatError(f"A printout is text, not a {type(text).__name__}.")
        text = text.as_text()
    printed = Printed() if text is None else read_printout(text)
    given = printed.coef if coef is None else _by_name("coef", coef)
    if not given:
        raise BetahatError("Give a printout's text, or coef=, std_error=, sigma= and n=.")
    names = sorted(given, key=lambda name: name not in INTERCEPTS)
    design = printed_design(names, printed.formula, printed.response)
    places = dict.fromkeys(INTERCEPTS if design.formula.intercept else (), 0)
    places |= {name: j for spellings in (design.names, names) for j, name in enumerate(spellings)}
    beta = np.array([given[name] for name in names])
    kept = ~np.isnan(beta)
    matrix = None if vcov is None else _matrix(vcov, list(given), places, kept)
    errors = _in_order("std_error", printed.std_error if std_error is None else std_error, places)
    errors = _std_errors(errors, matrix, beta, design)
    if (n := printed.n if n is None else n) is None:
        raise BetahatError("The degrees of freedom need the number of rows. Give `n`.")
    df = check_count("n", n, int(kept.sum()) + 1) - int(kept.sum())
    sigma = _bounded("sigma", printed.sigma if sigma is None else sigma, _SMALLEST, _LARGEST)
    notes = list(printed.notes)
    if not kept.all():
        aliased = listing(design.names[j] for j in np.flatnonzero(~kept))
        notes.append(
            f"The summary has no estimate for {aliased}; the rest are of the model without."
        )
    centres = _in_order("means", {} if means is None else means, places)
    solution, covariance, lacking = _estimates(
        design, beta, errors, matrix, centres, sigma, df, printed, notes
    )
    common: dict[str, Any] = {
        "n": int(n),
        "constant": np.eye(solution.rank)[0] if design.formula.intercept and kept[0] else None,
        "method": "a printed summary",
        "level": check_fraction("level", level),
        "caveats": tuple(notes),
        "saved_support": Support({}, math.inf, ()),
        "stated": frozen(errors),
        "stated_r2": _bounded("r2", printed.r2 if r2 is None else r2, 0, 1),
        "stated_f": printed.f_statistic if coef is None and std_error is None else None,
        "weighted": printed.weighted,
    }
    if not lacking:
        return SummaryFit(design, solution, covariance, **common)
    return PartialFit(design, solution, covariance, **common, stated_sigma=sigma, lacking=lacking)


def _estimates(
    design: Design,
    beta: Array,
    errors: Array,
    vcov: Array | None,
    means: Array,
    sigma: float,
    df: int,
    printed: Printed,
    notes: list[str],
) -> tuple[Solution, Covariance, str]:
    """The solution and the covariance, and if they are incomplete a sentence on what to supply."""
    kept, classical = ~np.isnan(beta), printed.cov == "classical"
    rank, scale = int(kept.sum()), 1.0 if math.isnan(sigma) else sigma
    whole = Covariance(printed.cov, printed.cov, df, scale, None if classical else np.eye(rank))
    simple = rank == 2 and design.formula.intercept and kept[0] and classical
    simple = simple and not printed.weighted and vcov is None
    alone = np.diag(scale / errors[kept])
    correlation = None if vcov is None else _correlation_root(vcov[np.ix_(kept, kept)])
    if classical and not math.isnan(sigma):
        if correlation is not None or rank == 1:
            r = alone if correlation is None else solve_triangular(correlation, alone)
            return _solution(design, r, beta, sigma, df), whole, ""
        if simple:
            slope = int(np.flatnonzero(kept)[1])
            mean = _mean(design, slope, errors, sigma**2 / (df + 2), means[slope], notes)
            if not math.isnan(mean):
                r = np.diag([math.sqrt(df + 2), sigma / errors[slope]])
                return _solution(design, r, beta, sigma, df, {slope: mean}), whole, ""
    solution = _solution(design, alone, beta, scale, df)
    if correlation is not None:
        if classical:
            raise BetahatError("`vcov` needs the residual standard deviation too. Give `sigma`.")
        lacking = "This needs the data: robust standard errors do not determine it."
        return solution, Covariance(whole.name, whole.name, df, scale, correlation), lacking
    lacking = "A summary does not give the covariances between coefficients, which this needs. "
    if not simple:
        lacking += "Give from_summary `vcov`: vcov(fit) in R, or fit.cov_params() in statsmodels."
    elif math.isnan(sigma):
        lacking += "Give from_summary `sigma` and the predictor's mean in `means`."
    else:
        name, size = design.names[slope], number(_mean_size(errors, slope, sigma**2 / (df + 2)))
        lacking += (
            f"It puts the mean of `{name}` at about {size} or -{size}: tell from_summary which, "
            f"with means={{{name!r}: ...}} (--means)."
        )
    return solution, VariancesOnly(**vars(whole), lacking=lacking), lacking


def _solution(
    design: Design,
    r: Array,
    beta: Array,
    sigma: float,
    df: int,
    means: Mapping[int, float] | None = None,
) -> Solution:
    """The solution whose X, less its `means` and aliased columns, has the factor `r`."""
    kept = np.append(~np.isnan(beta), False)
    by, theta = np.zeros(len(kept)), np.append(np.nan_to_num(beta), -1)
    for place, mean in (means or {}).items():
        by[place] = mean
        theta[0] += mean * theta[place]
    full = np.zeros((len(kept), len(kept)))
    full[np.ix_(kept, kept)] = r
    full[kept, -1] = r @ theta[kept]
    full[-1, -1] = sigma * math.sqrt(df)
    shift = Shift.of(by, design.anchor)
    return Solution(
        Factor.of(full), shift, frozen(theta), frozen(np.nan_to_num(beta)), sigma**2 * df
    )


def _mean_size(errors: Array, slope: int, at_mean: float) -> float:
    """|x̄|, from Var(β̂₀) = σ²/n + x̄²·Var(β̂₁), where `at_mean` is σ²/n."""
    if errors[0] ** 2 < at_mean * (1 - 5 * _ROUNDING):
        raise BetahatError(
            "The intercept's standard error is below sigma/√n, which least squares cannot give. "
            "Check `sigma`, `n` and the standard errors; for a weighted fit give `vcov`."
        )
    return math.sqrt(max(errors[0] ** 2 - at_mean, 0)) / errors[slope]


def _mean(
    design: Design, slope: int, errors: Array, at_mean: float, given: float, notes: list[str]
) -> float:
    """The only predictor's mean: as given if the summary agrees, and NaN if its sign is unknown."""
    size = _mean_size(errors, slope, at_mean)
    if math.isnan(given):
        # A level's indicator has a positive mean, and the variance x̄(1 − x̄).
        variance = at_mean / errors[slope] ** 2
        indicator = design.levels and math.isclose(size * (1 - size), variance, rel_tol=_ROUNDING)
        return size if indicator else math.nan
    if abs(math.hypot(math.sqrt(at_mean), given * errors[slope]) / errors[0] - 1) <= _ROUNDING:
        return given
    problem = f"The standard errors put the mean of `{design.names[slope]}` at ±{number(size)}"
    if not given:
        raise BetahatError(f"{problem}, not 0. Correct `means`.")
    notes.append(f"{problem}, not {given:g}, so only the sign in `means` was used.")
    warn(notes[-1])
    return math.copysign(size, given)


def _correlation_root(vcov: Array) -> Array:
    """Upper-triangular U such that UUᵀ is the correlation matrix."""
    scales = np.sqrt(vcov.diagonal())
    correlation = vcov / scales / scales[:, None]
    if not np.abs(correlation - correlation.T).max() <= _ROUNDING:
        raise BetahatError("`vcov` must be finite and symmetric. Check its entries.")
    try:
        return np.asarray(np.linalg.cholesky(np.flip(correlation + correlation.T) / 2)[::-1, ::-1])
    except np.linalg.LinAlgError:
        raise BetahatError("`vcov` is not positive definite. Give it to more digits.") from None


def _std_errors(errors: Array, vcov: Array | None, beta: Array, design: Design) -> Array:
    """Those of `vcov` if there is one, which has more digits than a printout."""
    kept = ~np.isnan(beta)
    if vcov is not None:
        exact = np.sqrt(np.maximum(vcov.diagonal(), 0))
        if (clash := np.abs(errors - exact) > 5 * _ROUNDING * exact).any():
            j = int(clash.argmax())
            raise BetahatError(
                f"`vcov` gives `{design.names[j]}` a standard error of {number(exact[j])}, not "
                f"{number(errors[j])}. Check that it is of the same fit, in the same order."
            )
        errors = exact
    usable = (errors > _SMALLEST) & (errors < _LARGEST) & (np.abs(beta) < _LARGEST)
    if (bad := kept & ~usable).any() or not kept.any():
        raise BetahatError(
            f"`{design.names[int(bad.argmax())]}` needs a finite estimate and a positive standard "
            "error. Give them in `coef` and `std_error`, to more digits if they were rounded to 0."
        )
    return np.where(kept, errors, np.nan)


def _bounded(option: str, value: Any, low: float, high: float) -> float:
    if value is None:
        return math.nan
    if isinstance(value, (int, float, np.number)) and low <= value <= high:
        return float(value)
    wanted = "positive and finite" if low else f"between {low} and {high}"
    raise BetahatError(f"`{option}` must be {wanted}, not {value!r}.")


def _by_name(option: str, values: Any) -> dict[str, float]:
    try:
        return {str(k): math.nan if v is None else float(v) for k, v in values.items()}
    except (AttributeError, TypeError, ValueError):
        raise BetahatError(f'`{option}` must map names to numbers, as {{"x": 1.5}} does.') from None


def _place(option: str, name: str, places: Mapping[str, int]) -> int:
    if name not in places:
        raise BetahatError(
            f"`{option}` names `{name}`, which is no coefficient. {suggestion(name, places)}"
        )
    return places[name]


def _in_order(option: str, values: Any, places: Mapping[str, int]) -> Array:
    """A value for each coefficient, with NaN where none is given."""
    ordered = np.full(max(places.values()) + 1, np.nan)
    for name, value in _by_name(option, values).items():
        if abs(value) > _LARGEST:
            raise BetahatError(f"`{option}` must be finite, and is {value:g} for `{name}`.")
        ordered[_place(option, name, places)] = value
    return ordered


def _matrix(vcov: Any, given: list[str], places: Mapping[str, int], kept: Mask) -> Array:
    """`vcov` in the design's order. Without names, it is in the order of those `given`."""
    matrix = np.full((len(kept), len(kept)), np.nan)
    if hasattr(vcov, "items"):
        for name, row in vcov.items():
            matrix[_place("vcov", str(name), places)] = _in_order("vcov", row, places)
        return np.where(np.isnan(matrix), matrix.T, matrix)
    order = [places[name] for name in given]
    try:
        values = np.asarray(vcov, float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.shape != matrix.shape:
        order = [place for place in order if kept[place]]
    if values.shape != (len(order), len(order)):
        raise BetahatError(f"`vcov` must be a matrix with a row and a column for {listing(given)}.")
    matrix[np.ix_(order, order)] = values
    return matrix
