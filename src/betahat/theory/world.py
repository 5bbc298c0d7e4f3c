"""A world in which the truth is known: fixed predictors, a true mean, and the errors about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from betahat.arrays import Array
from betahat.data.opening import Data, as_source
from betahat.data.source import Source
from betahat.errors import BetahatError, check_count, suggestion
from betahat.formula.evaluate import evaluate_numbers
from betahat.formula.parser import parse
from betahat.formula.syntax import Node
from betahat.formula.terms import Formula, sides, term_name, updated
from betahat.linalg.solution import Solution, solve
from betahat.model.fit import Fit
from betahat.model.prepare import column_or_expression, columns_of, expand_on, prepare
from betahat.model.rows import Batch, Rows
from betahat.theory.checks import between, covariance_matrix, numbers
from betahat.theory.noise import (
    Autoregressive,
    Exchangeable,
    Groups,
    Independent,
    Known,
    Noise,
    Root,
)
from betahat.wording import amount, counted, listing

DEFAULT_ROWS = 100
_ROUNDING = 1e-9


class Predictors(NamedTuple):
    """Where X comes from. See `simulate` for these."""

    data: Data
    subset: str | None
    n: int | None
    collinearity: float | None
    seed: int


class Errors(NamedTuple):
    """What the errors are like. See `simulate` for these."""

    sigma: float | None
    variance: str | None
    rho: float | None
    group: str | None
    V: Any


@dataclass(frozen=True, eq=False)
class Model:
    """A formula's columns on the world's rows, which come last in every array.

    Attributes:
        x: Xᵀ.
        q: Qᵀ, for an orthonormal basis Q of X. Estimators work in it, whatever the units.
    """

    formula: Formula
    names: tuple[str, ...]
    x: Array
    offset: Array
    q: Array
    solution: Solution

    @classmethod
    def of(cls, rows: Rows) -> Model:
        block, design = rows.gather(lambda batch: batch.matrix), rows.design
        solution = solve(
            block.cross().toarray(), block.n, lambda measure: measure(block), rows.shift
        )
        columns = rows.shift.unshifted(block.toarray().T).T
        q = block.dot(solution.basis)
        return cls(design.formula, design.names, columns[:-1], -columns[-1], q, solution)

    @cached_property
    def to_coefficients(self) -> Array:
        """The matrix that takes coordinates in Q to coefficients."""
        return self.solution.shift.coefficients(self.solution.basis)[:-1]

    def residuals(self, values: Array) -> Array:
        return values - values @ self.q.T @ self.q

    def check_estimable(self) -> None:
        k, n = self.x.shape
        if k >= n:
            raise BetahatError(
                f"`{self.formula.right_side}` has {counted(k, 'coefficient')}, and there are only "
                f"{counted(n, 'row')}. Use more rows or fewer terms."
            )
        if aliased := [self.names[place] for place in np.flatnonzero(~self.solution.kept)]:
            raise BetahatError(
                f"In `{self.formula.right_side}`, earlier columns determine {listing(aliased)}, "
                "so there is nothing to estimate. Remove the redundant terms."
            )


@dataclass(frozen=True, eq=False)
class World:
    """y = Xβ + ε, and the models to be fitted to it."""

    response: str
    truth: Model
    coef: Array
    noise: Noise
    groups: Groups | None
    models: tuple[Model, ...]
    notes: tuple[str, ...]

    @cached_property
    def mean(self) -> Array:
        return self.coef @ self.truth.x + self.truth.offset

    def title(self, model: Model) -> str:
        return f"{self.response} ~ {model.formula.right_side}"

    def describe(self) -> str:
        rows = counted(len(self.mean), "row")
        return f"The truth is {self.title(self.truth)}, on {rows}, with {self.noise.description}."

    def check_has(self, term: str) -> None:
        """Refuse a term whose removal would leave the true formula as it is."""
        formula = self.truth.formula
        if updated(formula, f". ~ . - ({term})").right_side == formula.right_side:
            hint = suggestion(term, map(term_name, formula.terms))
            raise BetahatError(f"The truth has no term `{term}` to omit. {hint}".strip())

    def omitted(self, model: Model) -> list[int]:
        """The places of the true columns that a model does not span."""
        x, outside = self.truth.x, np.linalg.norm(model.residuals(self.truth.x), axis=1)
        rounding = _ROUNDING * x.std(axis=1) * len(x.T) ** 0.5 + 1e-14 * np.linalg.norm(x, axis=1)
        return np.flatnonzero(outside > rounding).tolist()

    def targets(self, model: Model) -> Array:
        """The true values of a model's coefficients: theirs once the omitted columns are added.

        So a needless term's is zero, and a model that codes the truth another way has its own.
        """
        named = dict(zip(self.truth.names, self.coef, strict=True))
        places, mean = self.omitted(model), self.mean - model.offset
        if places:
            omitted = self.truth.x[places]
            outside = model.residuals(omitted)
            lengths = np.linalg.norm(outside, axis=1)
            effects = np.linalg.lstsq(outside.T / lengths, model.residuals(mean), _ROUNDING)[0]
            mean = mean - effects / lengths @ omitted
        found = model.to_coefficients @ (model.q @ mean)
        given = np.array([named.get(name, 0.0) for name in model.names])
        return np.where(np.abs(found - given) <= self.rounding(model), given, found)

    def rounding(self, model: Model) -> Array:
        """For each of a model's coefficients, the size that is only rounding error."""
        return 1e-13 * np.linalg.norm(self.mean) * np.linalg.norm(model.to_coefficients, axis=1)


def make_world(
    truth: Fit | str, coef: Any, models: Sequence[str], predictors: Predictors, errors: Errors
) -> World:
    """The world in which `truth` holds. Every model has the same rows."""
    fit = truth if isinstance(truth, Fit) else None
    if fit is not None:
        source, formula, response = (
            _rows_of(fit, predictors),
            fit.design.formula,
            fit.design.response,
        )
    elif isinstance(truth, str):
        left, right = sides(parse(truth))
        source = _source(predictors, [right, *(sides(parse(text))[1] for text in models)])
        aside = [*(left.columns() if left else ()), *filter(None, [errors.group])]
        text = "~ " + right.span.text[right.span.start : right.span.end]
        formula = expand_on(text, source, [name for name in aside if source.find(name)])
        response = left.label if left else "y"
    else:
        raise BetahatError(
            f'The truth is a fit or a formula such as "y ~ x", not a {type(truth).__name__}.'
        )
    # The response is simulated later. A zero in its place leaves minus the offset beside X.
    formulas = [
        each._replace(response=parse("0"))
        for each in (formula, *(updated(formula, text) for text in models))
    ]
    variance = None
    if errors.variance is not None:
        variance = column_or_expression("variance", errors.variance, source)
    nodes = [node for each in formulas for node in (*each.variables, *each.offsets)]
    options: dict[str, Any] = {"subset": predictors.subset}
    nodes += [variance] if variance else []
    if fit is not None:
        framing = fit.require_rows("This").framing
        nodes += [*framing.numeric, *framing.others]
        options = {"like": fit.design, "weights": fit.weights and fit.weights.code}
        options["subset"] = framing.subset and framing.subset.code
    options["extra"] = list(dict.fromkeys(columns_of(nodes, source)))
    options["groups"] = [] if errors.group is None else [errors.group]
    rows, *others = (prepare(each, source, **options) for each in formulas)
    true, *fitted = map(Model.of, (rows, *others))
    groups = None
    if (name := errors.group) is not None:
        codes = rows.gather(lambda batch: rows.group_codes(batch, name))
        groups = Groups(np.unique(codes, return_inverse=True)[1])
    notes = rows.reduce(lambda batch: batch.frame.census).notes()
    if fit is not None and coef is None:
        notes.append("The fit's estimates are taken as the true coefficients.")
    for model in fitted or [true]:
        model.check_estimable()
    return World(
        response,
        true,
        _true_coefficients(coef, true.names, fit),
        _noise(errors, _variances(rows, variance), groups, fit),
        groups,
        tuple(fitted or [true]),
        tuple(notes),
    )


def _rows_of(fit: Fit, predictors: Predictors) -> Source:
    source = fit.require_rows("Taking a fit as the truth").source
    source.require_memory("Taking a fit as the truth")
    if fit.model != "lm":
        raise BetahatError(
            "Only a fit from `lm` can stand for the truth. Give its formula, the data and `coef`, "
            "and describe the errors with `variance`, `rho` or `V`."
        )
    for name in ("data", "subset", "n", "collinearity"):
        if getattr(predictors, name) is not None:
            raise BetahatError(
                f"A fit brings its own rows, so leave out `{name}`, or give a formula as the truth."
            )
    return source


def _source(predictors: Predictors, right_sides: Sequence[Node]) -> Source:
    """The data, or normal predictors whose sample moments are exactly those asked for."""
    if predictors.data is not None:
        if predictors.n is not None or predictors.collinearity is not None:
            raise BetahatError(
                "`n` and `collinearity` make predictors, so leave them or `data` out."
            )
        source = as_source(predictors.data)
        source.require_memory("The theory of a design")
        return source
    names = list(dict.fromkeys(name for side in right_sides for name in side.columns())) or ["x"]
    p = len(names)
    n = check_count("n", DEFAULT_ROWS if predictors.n is None else predictors.n, p + 1)
    rho = between("collinearity", predictors.collinearity or 0, -1 / max(p - 1, 1), 1)
    z = np.random.default_rng([predictors.seed, 1]).standard_normal((p, n)).T
    q, r = np.linalg.qr(z - z.mean(axis=0))
    x = np.linalg.cholesky(rho + (1 - rho) * np.eye(p)) @ (q * np.sign(r.diagonal())).T * n**0.5
    return as_source(dict(zip(names, x, strict=True)))


def _true_coefficients(coef: Any, names: Sequence[str], fit: Fit | None) -> Array:
    if coef is None and fit is None:
        raise BetahatError(f"Give the true coefficients as `coef`, for {listing(names)}.")
    if coef is None or isinstance(coef, Mapping):
        for name in coef or ():
            if name not in names:
                raise BetahatError(f"The truth has no `{name}`. {suggestion(str(name), names)}")
        known = {"Intercept": 0.0}
        if fit is not None:
            if fit.design.names != tuple(names):
                raise BetahatError(
                    "Rows that lack the other models' columns hold a whole level of the fit. "
                    "Fit again without those rows."
                )
            known = dict(zip(names, fit.solution.beta, strict=True))
        known |= coef or {}
        if absent := [name for name in names if name not in known]:
            raise BetahatError(f"`coef` lacks {listing(absent)}. Give each a true value.")
        coef = [known[name] for name in names]
    values = np.atleast_1d(numbers("coef", coef))
    if values.shape != (len(names),):
        raise BetahatError(f"`coef` needs {counted(len(names), 'number')}, for {listing(names)}.")
    return values


def _variances(rows: Rows, variance: Node | None) -> Array:
    """Each row's error variance relative to σ²: as given, or else the inverse of its weight."""

    def of(batch: Batch) -> Array:
        if variance is None:
            return np.ones(batch.n) if batch.frame.weights is None else 1 / batch.frame.weights
        values = evaluate_numbers(variance, batch.block, rows.design.learned)
        values = values if batch.frame.used is None else values[batch.frame.used]
        if (wrong := ~((values > 0) & np.isfinite(values))).any():
            raise BetahatError(
                f"The variance `{variance.label}` is {values[wrong][0]:g} in row "
                f"{batch.positions()[wrong][0] + 1}. It must be positive, as exp(x) is."
            )
        return np.asarray(values, float)

    return rows.gather(of)


def _noise(errors: Errors, variances: Array, groups: Groups | None, fit: Fit | None) -> Noise:
    sigma = errors.sigma
    if sigma is None:
        sigma = 1.0 if fit is None else fit.sigma
    sigma, n = between("sigma", sigma, 0), len(variances)
    root: Root = Independent()
    kind = "independent errors"
    if errors.V is not None:
        if errors.variance is not None or errors.rho is not None:
            raise BetahatError("`V` describes the errors fully. Leave out `variance` and `rho`.")
        v = covariance_matrix("V", errors.V, n)
        if not (variances := v.diagonal()).all():
            raise BetahatError("`V` has a zero on its diagonal. Every variance must be positive.")
        if np.count_nonzero(v) > n:
            root = Known(v / np.sqrt(np.outer(variances, variances)))
            kind = "errors correlated as in V"
    elif errors.rho and groups is not None:
        rho = between("rho", errors.rho, -1 / max(groups.sizes.max() - 1, 1), 1)
        root, kind = (
            Exchangeable(rho, groups),
            f"errors correlated {rho:g} within {errors.group}",
        )
    elif errors.rho:
        rho = between("rho", errors.rho, -1, 1)
        root, kind = Autoregressive(rho, n), f"AR(1) errors correlated {rho:g}"
    sd = sigma * np.sqrt(variances)
    size = f"from {amount(sd.min())} to {amount(sd.max())}" if np.ptp(sd) else amount(sd[0])
    return Noise(sd, root, f"{kind} (standard deviation {size})")
