"""The value of an expression on a block of rows. Logic has three values: 0, 1 and NaN."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl

from betahat.arrays import Array
from betahat.data.block import Block, Kind, Labels, Values, is_missing
from betahat.data.columns import tidy_text
from betahat.data.levels import text_to_numbers
from betahat.errors import BetahatError
from betahat.formula import bases, functions
from betahat.formula.syntax import Node

# What each term learned from the data, by the term's code.
Learned = Mapping[str, tuple[float, ...]]
Value = Values | float | str

_YEAR = re.compile(r"(19|20)\d\d(\d{4})?")  # 2024, or 20240331
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "%%": np.mod,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}


def evaluate(node: Node, block: Block, learned: Learned) -> Values:
    """A value for each row: labels, numbers, or for a basis a row of numbers for each column."""
    if node.form == "name":
        return block.columns[node.value]
    with np.errstate(all="ignore"):  # the caller reports values that are not finite, by row
        value = _Evaluator(block, learned).value(node)
    if isinstance(value, str):
        raise node.span.error("Quoted text alone is not a variable. Put a name in backticks.")
    return value if isinstance(value, Labels) or np.ndim(value) else np.full(block.size, value)  # type: ignore[return-value]


def evaluate_numbers(node: Node, block: Block, learned: Learned) -> Array:
    """As `evaluate`, for an expression that must give one number a row."""
    if node.form == "name" and not isinstance(values := block.columns[node.value], Labels):
        return np.ascontiguousarray(values, float)
    with np.errstate(all="ignore"):
        numbers = _Evaluator(block, learned).numbers(node)
    return numbers if np.ndim(numbers) else np.full(block.size, numbers)


def not_a_number(name: str, labels: Labels, start: int) -> BetahatError | None:
    """The error for the first cell of `labels` that is not a number, if there is one."""
    words = np.flatnonzero(labels.spread(np.isnan(text_to_numbers(labels.levels)), False))
    if not words.size:
        return None
    return BetahatError(
        f"`{name}` must hold numbers, but row {start + words[0] + 1} has "
        f"{labels.label(words[0])!r}. Correct that cell, or leave it empty if it is missing."
    )


def check_date_comparisons(nodes: Iterable[Node], kinds: Mapping[str, Kind]) -> None:
    """Refuse `day > 2024` and `day > 2024-03-31`, whose right sides are counts of days."""
    if "date" not in kinds.values():
        return
    for test in (part for node in nodes for part in node.walk() if part.form == "chain"):
        if len(test.marks) > 1 or test.marks[0] not in (*_COMPARISONS, "%in%"):
            continue
        for column, other in (test.children, test.children[::-1]):
            if column.form != "name" or kinds.get(column.value) != "date" or other.columns():
                continue
            if any(n.form == "number" and _YEAR.fullmatch(n.value) for n in other.walk()):
                raise other.span.error(
                    f"`{column.label}` holds dates, and this would be taken for a count of days. "
                    "Write a whole date in quotes, as in '2024-03-31'."
                )


class _Evaluator:
    def __init__(self, block: Block, learned: Learned) -> None:
        self._block, self._learned = block, learned

    def value(self, node: Node) -> Value:
        match node.form:
            case "name":
                return self._block.columns[node.value]
            case "number":
                return np.float64(functions.literal(node))
            case "text":
                return node.value
            case "group":
                return self.value(node.children[0])
            case "call":
                return self._call(node)
            case "chain":
                return self._chain(node)
            case "unary" if node.value != "~":
                x = self.numbers(node.children[0])
                return _logical(x == 0, x) if node.value == "!" else -x if node.value == "-" else x
        raise node.span.error("This can be used among a formula's terms, but not in arithmetic.")

    def numbers(self, node: Node) -> Any:
        """Always floating point, so that integers cannot overflow."""
        return self._as_numbers(self.value(node), node)

    def _as_numbers(self, value: Value, node: Node) -> Any:
        if isinstance(value, str):
            raise node.span.error("This is text, and a number is needed. Names go in backticks.")
        if isinstance(value, Labels):
            if error := not_a_number(node.label, value, self._block.start):
                raise error
            return value.spread(text_to_numbers(value.levels), np.nan)
        if np.ndim(value) > 1:
            raise node.span.error("This has several columns, so it can only be a term of its own.")
        return np.asarray(value, float)

    def _chain(self, node: Node) -> Value:
        first = node.children[0]
        left = self.value(first)
        for mark, child in zip(node.marks, node.children[1:], strict=True):
            if mark == "%in%":
                items = functions.listed(child)
                hits = [self._compare("==", left, self.value(item), item) for item in items]
                left = np.any(np.equal(np.broadcast_arrays(0, *hits), 1), axis=0).astype(float)
            elif mark in _COMPARISONS:
                if len(node.marks) > 1:
                    raise node.span.error("Join comparisons with &, as in 0 < x & x < 1.")
                left = self._compare(mark, left, self.value(child), child)
            else:
                left = _operate(mark, self._as_numbers(left, first), self.numbers(child), node)
        return left

    def _compare(self, mark: str, left: Value, right: Value, node: Node) -> Any:
        if isinstance(left, (str, Labels)) and isinstance(right, (str, Labels)):
            a, b = _ranks(left, right)
        else:
            a, b = (self._comparable(side, node) for side in (left, right))
        return _logical(_COMPARISONS[mark](a, b), np.minimum(a, b))

    def _comparable(self, value: Value, node: Node) -> Any:
        """Text that is compared with numbers stands for a number, a truth value or a date."""
        if isinstance(value, Labels) and not_a_number("", value, 0):
            raise node.span.error("This compares text with a number. Put the value in quotes.")
        if not isinstance(value, str):
            return self._as_numbers(value, node)
        for kind in ("boolean", "date"):
            if not np.isnan(number := text_to_numbers(pl.Series([value]), kind)[0]):
                return number
        raise node.span.error("This compares numbers with text. Write a date as '2024-03-31'.")

    def _call(self, node: Node) -> Value:
        name, given = node.value, functions.arguments(node)
        if name == "I" or name in functions.FACTORS:
            return self.value(given["x"])
        if name == "is.na":
            value = self.value(given["x"])
            missing = is_missing(value if isinstance(value, Labels) else self.numbers(given["x"]))
            return missing.astype(float)
        if name == "ifelse":
            test, yes, no = (self.numbers(given[part]) for part in ("test", "yes", "no"))
            return np.where(np.isnan(test), np.nan, np.where(test, yes, no))
        if given["x"].is_call(*functions.FACTORS):
            raise given["x"].span.error(f"`{name}` needs numbers, and this is a factor.")
        x = self.numbers(given["x"])
        if name in functions.PAIRWISE:
            return functions.PAIRWISE[name](x, self.numbers(given["y"]))
        if name in functions.ELEMENTWISE:
            result: Array = functions.ELEMENTWISE[name](x)
            return result / np.log(self.numbers(given["base"])) if "base" in given else result
        if functions.learns(node) and node.code not in self._learned:
            raise node.span.error(f"`{name}` cannot be used here.")
        if name in functions.MOMENTS:
            mean, sd = self._learned[node.code]
            return {"mean": mean, "sd": sd}.get(name, (x - mean) / (sd if name == "scale" else 1))
        return self._basis(node, np.broadcast_to(x, self._block.size))

    def _basis(self, node: Node, x: Array) -> Array:
        if not functions.learns(node):
            return bases.raw_polynomial(x, functions.polynomial_form(node)[0])
        learned = self._learned[node.code]
        if node.value == "poly":
            return bases.orthogonal_polynomial(x, learned)
        if node.value == "ns":
            return bases.natural_spline(x, learned)
        return bases.b_spline(x, learned, functions.spline_form(node)[0])


def _logical(truth: Any, inputs: Any) -> Array:
    """`truth` as 0 and 1, and missing wherever `inputs` is."""
    return np.where(np.isnan(inputs), np.nan, truth)


def _operate(mark: str, a: Any, b: Any, node: Node) -> Any:
    if mark in _ARITHMETIC:
        return _ARITHMETIC[mark](a, b)
    if mark == "^":
        return a ** (b if np.ndim(b) else float(b))
    if mark == "&":
        return np.where((a == 0) | (b == 0), 0.0, _logical(True, np.minimum(a, b)))
    if mark == "|":
        return np.where((abs(a) > 0) | (abs(b) > 0), 1.0, _logical(False, np.minimum(a, b)))
    raise node.span.error(
        f"`{mark}` joins terms and has no meaning in arithmetic. Multiply with *."
    )


def _ranks(*sides: str | Labels) -> list[Any]:
    """Texts as their places in one order: a categorical column's own, or else sorted."""
    texts = [tidy_text(pl.Series([s])) if isinstance(s, str) else s.levels for s in sides]
    declared = [side.levels for side in sides if isinstance(side, Labels) and side.declared]
    order = pl.Enum(pl.concat([*declared, pl.concat(texts).sort()]).unique(maintain_order=True))
    places = [text.cast(order).to_physical().to_numpy().astype(float) for text in texts]
    pairs = zip(sides, places, strict=True)
    return [place[0] if isinstance(s, str) else s.spread(place, np.nan) for s, place in pairs]
