"""The functions that a formula may call, and their arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from betahat.data.block import Kind
from betahat.errors import BetahatError, suggestion
from betahat.formula.syntax import PI, Node
from betahat.wording import listing

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "expm1": np.expm1,
    "qlogis": lambda p: np.log(p) - np.log1p(-p),
    "sign": np.sign,
    "round": np.rint,
    "floor": np.floor,
    "ceiling": np.ceil,
    "as.numeric": np.positive,
    "offset": np.positive,
}
PAIRWISE: dict[str, Callable[..., Any]] = {"pmin": np.minimum, "pmax": np.maximum}
RANKINGS: dict[str, Callable[..., Any]] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
COMPARISONS: dict[str, Callable[..., Any]] = {"==": np.equal, "!=": np.not_equal, **RANKINGS}
FACTORS = ("factor", "C", "as.factor")
MOMENTS = ("mean", "sd", "center", "scale")
SPLINES = ("ns", "bs")
LAGS = ("lag", "lead", "diff")

_LOGICAL_MARKS = {*COMPARISONS, "&", "|", "!", "%in%"}
_CONSTANTS = {"TRUE": 1.0, "FALSE": 0.0, PI: np.pi}

# Each function's parameters in order, and how many of them are required.
_SIGNATURES: dict[str, tuple[tuple[str, ...], int]] = {
    **dict.fromkeys((*ELEMENTWISE, *MOMENTS, "I", "is.na"), (("x",), 1)),
    **dict.fromkeys(PAIRWISE, (("x", "y"), 2)),
    **dict.fromkeys(FACTORS, (("x", "ref", "levels"), 1)),
    **dict.fromkeys(LAGS, (("x", "k"), 1)),
    "log": (("x", "base"), 1),
    "cut": (("x", "breaks", "labels", "include.lowest", "right"), 2),
    "row_number": ((), 0),
    "cbind": (("events", "others"), 2),
    "ifelse": (("test", "yes", "no"), 3),
    "poly": (("x", "degree", "raw"), 1),
    "ns": (("x", "df", "knots", "Boundary.knots"), 1),
    "bs": (("x", "df", "knots", "degree", "Boundary.knots"), 1),
}


def arguments(call: Node) -> dict[str, Node]:
    """A call's arguments by the names of their parameters."""
    if call.value == "c":
        raise call.span.error("`c()` lists values only after %in%, or as levels, breaks or knots.")
    if call.value not in _SIGNATURES:
        raise call.span.error(f"There is no function `{call.value}`. {_instead_of(call.value)}")
    parameters, required = _SIGNATURES[call.value]
    positions = (name for name in parameters if name not in call.marks)
    bound: dict[str, Node] = {}
    for keyword, child in zip(call.marks, call.children, strict=True):
        name = keyword or next(positions, "")
        if not parameters:
            raise child.span.error(f"`{call.value}` takes nothing: write {call.value}().")
        if name not in parameters or name in bound:
            raise child.span.error(f"`{call.value}` takes only {listing(parameters)}, once each.")
        bound[name] = child
    if absent := [name for name in parameters[:required] if name not in bound]:
        raise call.span.error(f"`{call.value}` needs a value for {listing(absent)}.")
    return bound


def _instead_of(name: str) -> str:
    """A suggestion only for a slip of the keys: a like name is often quite another function."""
    typed = name.casefold()
    if slips := [
        known
        for known in _SIGNATURES
        if sorted(typed) == sorted(known.casefold())
        or (len(known) > 3 and SequenceMatcher(None, typed, known).ratio() >= 0.8)
    ]:
        return suggestion(name, slips)
    known = listing(sorted(_SIGNATURES, key=str.lower), quote="", most=len(_SIGNATURES))
    return f"Add its values to the table as a column, or use these: {known}."


def refuse_row_numbers(nodes: Iterable[Node]) -> None:
    """Refuse to evaluate terms on other rows than the table's whose rows they count."""
    if any(
        part.is_call("row_number") for node in nodes if node.form != "name" for part in node.walk()
    ):
        raise BetahatError(
            "`row_number()` counts the rows of the fit's own table, so it has no value for others. "
            "Add the numbers to the table as a column, or leave a row out with `subset`."
        )


def literal(node: Node) -> float:
    """The value of a number written out, with or without a sign."""
    if node.form == "unary" and node.value in "+-":
        return literal(node.children[0]) * (-1 if node.value == "-" else 1)
    if node.form != "number":
        raise node.span.error("This must be a number written out, or TRUE or FALSE.")
    return float(_CONSTANTS.get(node.value, node.value))


def listed(node: Node) -> tuple[Node, ...]:
    """The items of `c(...)`, or the node alone."""
    return node.children if node.is_call("c") else (node,)


def unwrapped(node: Node) -> Node:
    """The node without enclosing brackets, `I()` or `factor()`."""
    bare = node.bare()
    return unwrapped(arguments(bare)["x"]) if bare.is_call(*FACTORS) else bare


def has_reference(variable: Node) -> bool:
    """Whether it is a call of `factor` with a `ref=`."""
    return variable.is_call(*FACTORS) and "ref" in arguments(variable)


def kind_of(variable: Node, kinds: Mapping[str, Kind]) -> Kind:
    """What a variable's values are, given what each column holds."""
    inner = unwrapped(variable)
    if inner.is_call("lag", "lead"):
        return kind_of(arguments(inner)["x"], kinds)
    if inner.form == "name":
        return kinds[inner.value]
    logical = inner.is_call("is.na") or {inner.value, *inner.marks} & _LOGICAL_MARKS
    return "boolean" if logical else "number"


def comparisons(nodes: Iterable[Node]) -> Iterator[Node]:
    """The comparisons within `nodes`, including those by %in%."""
    parts = (part for node in nodes if node.children for part in node.walk())
    return (p for p in parts if p.form == "chain" and p.marks[0] in (*COMPARISONS, "%in%"))


def whole(given: dict[str, Node], name: str, default: int, least: int, most: int) -> int:
    """A whole-number argument, such as a degree."""
    if name not in given:
        return default
    value = literal(given[name])
    if not (least <= value <= most and value.is_integer()):
        raise given[name].span.error(f"`{name}` must be a whole number from {least} to {most}.")
    return int(value)


def polynomial_form(call: Node) -> tuple[int, bool]:
    """The degree of a `poly` term, and whether it is raw."""
    given = arguments(call)
    return whole(given, "degree", 1, 1, 30), "raw" in given and bool(literal(given["raw"]))


def spline_form(call: Node) -> tuple[int, int]:
    """The degree of a spline, and the number of its inner knots."""
    given = arguments(call)
    degree = whole(given, "degree", 3, 1, 10)
    fewest = degree if call.value == "bs" else 1
    df = whole(given, "df", fewest, fewest, 200)
    return degree, len(listed(given["knots"])) if "knots" in given else df - fewest


def basis_width(variable: Node) -> int | None:
    """The number of columns of a polynomial or a spline; None for any other variable."""
    if variable.is_call("poly"):
        return polynomial_form(variable)[0]
    if not variable.is_call(*SPLINES):
        return None
    degree, inner = spline_form(variable)
    return inner + (degree if variable.value == "bs" else 1)


def learns(node: Node) -> bool:
    """Whether this call learns something from the data."""
    return node.is_call(*MOMENTS, *SPLINES) or (
        node.is_call("poly") and not polynomial_form(node)[1]
    )
