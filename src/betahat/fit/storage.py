"""A fit as the fields of a saved document, and back. `docs/saved-fits.md` describes the format."""

from __future__ import annotations

from typing import Any

import numpy as np

from betahat.arrays import Array
from betahat.covariance.storage import covariance_from_saved
from betahat.data.levels import kind_from_saved, levels_from_saved, levels_to_saved
from betahat.data.saved import Saved, check_field
from betahat.design.lagged import TIME_STEP
from betahat.design.weights import PRECISION, WEIGHT_TYPES
from betahat.fit.absorbed import absorbed_from_saved
from betahat.fit.estimates import Estimates
from betahat.fit.smearing import smearing_from_saved
from betahat.fit.support import Extent, Support
from betahat.formula import functions
from betahat.formula.categorical import Coding
from betahat.formula.design import MOST_COLUMNS, Design, is_categorical
from betahat.formula.lags import lags_in
from betahat.formula.learn import learned_length, learners
from betahat.formula.parser import parse
from betahat.formula.terms import Formula, expand, random_term
from betahat.linalg.factor import Factor
from betahat.linalg.shift import Shift
from betahat.linalg.solution import Solution

_AGREEMENT = 1e-9


def fit_to_saved(fit: Estimates) -> dict[str, Any]:
    solution = fit.solution
    return {
        "design": design_to_saved(fit.design),
        "method": fit.method,
        "n": fit.n,
        "weights": fit.weights.code if fit.weights else None,
        "weight_type": fit.weight_type.name,
        "frequencies": fit.frequencies.code if fit.frequencies else None,
        "mean_weight": fit.mean_weight,
        "subset": fit.subset,
        "log_weights": fit.log_weights,
        "level": fit.level,
        "coefficients": solution.beta,
        "rss": solution.rss,
        "shift": solution.shift.by,
        "theta": solution.theta,
        "factor": solution.factor.r[np.triu_indices(len(solution.theta))],
        "constant": fit.constant,
        "covariance": fit.covariance.to_saved(solution.loadings[solution.kept], fit.constant),
        "absorbed": fit.absorbed.to_saved() if fit.absorbed else None,
        "support": fit.support._asdict(),
        "smearing": fit.smearing._asdict() if fit.smearing else None,
    }


def fit_fields(saved: Saved) -> dict[str, Any]:
    """The fields that every kind of `Fit` has."""
    design = design_from_saved(saved.part("design"))
    solution = _solution(saved, design)
    n, level = saved.get("n", int), saved.number("level")
    check_field(max(solution.rank, 1) <= n < 2**63, "n")
    absorbed = None
    if design.formula.absorbed:
        absorbed = absorbed_from_saved(saved.part("absorbed"), design)
        check_field(solution.rank + absorbed.parameters <= n, "absorbed")
    check_field(0 < level < 1, "level")
    check_field(method := saved.get("method", str), "method")
    check_field("constant" not in saved or solution.rank, "constant")
    weight_type = saved.get("weight_type", str) if "weight_type" in saved else PRECISION.name
    check_field(weight_type in WEIGHT_TYPES, "weight_type")
    mean_weight = saved.number("mean_weight") if "mean_weight" in saved else 1.0
    check_field(mean_weight > 0, "mean_weight")
    return {
        "design": design,
        "solution": solution,
        "covariance": covariance_from_saved(saved.part("covariance"), solution),
        "n": n,
        "absorbed": absorbed,
        "constant": saved.array("constant", solution.rank) if "constant" in saved else None,
        "method": method,
        "weights": parse(saved.get("weights", str)) if "weights" in saved else None,
        "weight_type": WEIGHT_TYPES[weight_type],
        "frequencies": parse(saved.get("frequencies", str)) if "frequencies" in saved else None,
        "mean_weight": mean_weight,
        "subset": saved.get("subset", str) if "subset" in saved else None,
        "log_weights": saved.number("log_weights"),
        "level": level,
        "caveats": saved.notes("notes"),
        "saved_support": (support := support_from_saved(saved.part("support"), design)),
        "saved_smearing": (
            smearing_from_saved(saved.part("smearing"), len(support.smearing), solution)
            if "smearing" in saved
            else None
        ),
    }


def _solution(saved: Saved, design: Design) -> Solution:
    width = len(design.names) + 1
    triangle = saved.array("factor", width * (width + 1) // 2)
    r: Array = np.zeros((width, width))
    r[np.triu_indices(width)] = triangle
    factor = Factor.of(r)
    check_field((r.diagonal() >= 0).all() and np.isfinite(factor.amplification).all(), "factor")
    shift = Solution.of(factor, Shift.of(saved.array("shift", width), design.anchor)).shift
    theta, beta = saved.array("theta", width), saved.array("coefficients", width - 1)
    solution = Solution(factor, shift, theta, beta, saved.number("rss"))
    _check_agreement(solution)
    return solution


def _check_agreement(solution: Solution) -> None:
    """The parts of a solution are redundant, so damage to any one of them shows."""
    (r, _), shift, theta, beta, rss = solution
    sizes = np.abs(theta) + np.abs(shift.anchor) * (np.abs(shift.by) @ np.abs(theta))
    gaps = np.abs(shift.coefficients(theta)[:-1] - beta)
    check_field((gaps <= _AGREEMENT * sizes[:-1]).all(), "coefficients")
    scale = np.linalg.norm(r, axis=0) @ np.abs(theta)
    check_field(theta[-1] == -1 and (np.abs(r[:-1] @ theta) <= _AGREEMENT * scale).all(), "factor")
    check_field(
        rss >= 0 and (solution.perfect or np.isclose(r[-1, -1] ** 2, rss, _AGREEMENT, 0)), "rss"
    )


def support_from_saved(saved: Saved, design: Design) -> Support:
    part = saved.part("extents")
    check_field(set(part.names()) <= set(design.settable), "extents")
    extents = {name: Extent(*part.array(name, 4, finite=False).tolist()) for name in part.names()}
    smearing = saved.array("smearing", None, finite=False)
    return Support(extents, saved.number("leverage"), tuple(smearing.tolist()))


def design_to_saved(design: Design) -> dict[str, Any]:
    formula = design.formula
    return {
        "response": formula.response.code if formula.response else None,
        "intercept": formula.intercept,
        "terms": [[variable.code for variable in term] for term in formula.terms],
        "offsets": [offset.code for offset in formula.offsets],
        "random": [node.code for node in formula.random],
        "absorbed": [effect.code for effect in formula.absorbed],
        "columns": design.names,
        "kinds": dict(design.kinds),
        "learned": {code: v for code, v in design.learned.items() if not isinstance(v, Coding)},
        "codings": {
            code: v._asdict() for code, v in design.learned.items() if isinstance(v, Coding)
        },
        "levels": {code: levels_to_saved(levels) for code, levels in design.levels.items()},
    }


def design_from_saved(
    saved: Saved, most_columns: int = MOST_COLUMNS, *, observed: bool = True
) -> Design:
    """`observed` says whether its formula has a response."""
    codes = [Saved({"terms": term}).texts("terms") for term in saved.get("terms", list)]
    check_field(all(codes), "terms")
    response = parse(saved.get("response", str)) if observed else None
    offsets = tuple(map(parse, saved.texts("offsets")))
    terms = tuple(tuple(map(parse, term)) for term in codes)
    bars = [
        random_term(parse(code)) for code in (saved.texts("random") if "random" in saved else ())
    ]
    check_field(all(bars), "random")
    random = tuple(filter(None, bars))
    formula = Formula(response, terms, saved.get("intercept", bool), offsets, random=random)
    if "absorbed" in saved and (effects := " + ".join(saved.texts("absorbed"))):
        formula = formula._replace(absorbed=expand(f"~ 1 | {effects}").absorbed)
    slopes = [node for effect in formula.absorbed for node in effect.slopes]
    nodes = [*filter(None, [response]), *formula.variables, *offsets, *slopes]
    for call in (part for node in nodes for part in node.walk() if part.form == "call"):
        if call.value != "c":
            functions.arguments(call)
    kinds = {
        name: kind_from_saved(saved.part("kinds"), name) for name in saved.part("kinds").names()
    }
    check_field(all(name in kinds for node in nodes for name in node.columns()), "kinds")
    part = saved.part("learned")
    learned = {code: tuple(part.array(code, None).tolist()) for code in part.names()}
    for code in saved.part("codings").names() if "codings" in saved else ():
        learned[code] = _coding(saved.part("codings").part(code))
    timelines = [code for code in learned if code.startswith(TIME_STEP)]
    check_field(timelines or not lags_in(nodes), "learned")
    check_field(all(part.array(code, 2)[0] > 0 for code in timelines), "learned")
    for call in learners(nodes):
        values = part.array(call.code, learned_length(call))
        ordered = (np.diff(values) >= 0).all() and values[0] < values[1] and values[-2] < values[-1]
        check_field(call.value not in functions.SPLINES or ordered, "learned")
    factors = [node.code for node in formula.variables if is_categorical(node, kinds)]
    levels = {code: levels_from_saved(saved.part("levels").part(code)) for code in factors}
    design = Design(formula, kinds, learned, levels, most_columns)
    check_field(design.names == saved.texts("columns"), "columns")
    return design


def _coding(saved: Saved) -> Coding:
    labels, codes = saved.texts("labels"), saved.array("codes", None)
    check_field(len(codes) in (0, len(labels)), "codings")
    return Coding(labels, tuple(codes.tolist()))
