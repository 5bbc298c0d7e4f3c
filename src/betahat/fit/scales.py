"""The link that undoes a formula's transformed response, and the choice between the two scales."""

from __future__ import annotations

import math

import numpy as np

from betahat.data.block import Block
from betahat.errors import BetahatError, check_choice
from betahat.fit.links import Asinh, Link, Log, PowerLink
from betahat.formula import functions
from betahat.formula.design import Design
from betahat.formula.evaluate import evaluate_numbers
from betahat.formula.parser import parse
from betahat.formula.syntax import Node
from betahat.notes import Note, option

_LOG_RATES = {"log": 1.0, "log1p": 1.0, "log2": math.log(2), "log10": math.log(10)}
_PLACEHOLDER = parse("y")


def response_link(design: Design) -> Link:
    """How to undo a log, asinh, a power or a change of units. Anything else stays as it is."""
    response, unchanged = design.formula.response, Link(design.response, "model")
    if response is None or (outer := response.bare()).form == "name":
        return unchanged
    if outer.is_call(*_LOG_RATES):
        given, rate = functions.arguments(outer), _LOG_RATES[outer.value]
        if "base" in given:
            if given["base"].form != "number":
                return unchanged
            rate = math.log(functions.literal(given["base"]))
        name, origin, unit = _units(given["x"].bare(), design)
        origin -= unit * outer.is_call("log1p")
        return Log(name, "response", origin, unit, smeared=True, rate=rate)
    if outer.is_call("asinh"):
        name, origin, unit = _units(functions.arguments(outer)["x"].bare(), design)
        return Asinh(name, "response", origin, unit, smeared=True)
    core, offset, stretch = _as_line(outer, design)
    if core.form == "name":
        return Link(core.value, "response", -offset / stretch, 1 / stretch)
    base, power, multiple = _as_power(core)
    if power == 1:
        return unchanged
    name, origin, unit = _units(base, design)
    curve = {"power": power, "offset": offset, "stretch": stretch * multiple}
    return PowerLink(name, "response", origin, unit, generalized=False, smeared=True, **curve)


def _units(node: Node, design: Design) -> tuple[str, float, float]:
    """The name of y, and the origin and unit for which y = origin + unit·node."""
    core, offset, stretch = _as_line(node, design)
    if core.form != "name":
        return node.label, 0.0, 1.0
    return core.value, -offset / stretch, 1 / stretch


def _as_line(node: Node, design: Design) -> tuple[Node, float, float]:
    """The innermost part of which the node is a + b·part, with a and b."""
    varying = [child for child in node.children if _varies(child)]
    if len(varying) != 1 or len(node.columns()) != 1:
        return node, 0.0, 1.0
    place = node.children.index(varying[0])
    if node.form == "chain":
        linear = set(node.marks) <= {"+", "-", "*", "/"} and ("+", *node.marks)[place] != "/"
    else:
        linear = node.form == "group" or node.value in ("+", "-", "I", "center", "scale")
    if not linear:
        return node, 0.0, 1.0
    children = (*node.children[:place], _PLACEHOLDER, *node.children[place + 1 :])
    probe = Block(0, 2, dict.fromkeys(["y", *node.columns()], np.arange(2.0)))
    outer = Node(node.form, node.value, node.span, children, node.marks)
    learned = {**design.learned, outer.code: design.learned.get(node.code, ())}
    at_zero, at_one = evaluate_numbers(outer, probe, learned)
    core, offset, stretch = _as_line(varying[0], design)
    if not (step := float(at_one - at_zero)):
        return node, 0.0, 1.0
    return core, float(at_zero) + step * offset, step * stretch


def _as_power(node: Node) -> tuple[Node, float, float]:
    """The base, power and multiple for which the node is multiple·base^power."""
    if node.is_call("sqrt"):
        return functions.arguments(node)["x"].bare(), 0.5, 1.0
    if node.marks in (("^",), ("/",)):
        left, right = (child.bare() for child in node.children)
        if node.marks == ("^",) and not right.columns() and (power := _constant(right)):
            return left, power, 1.0
        if node.marks == ("/",) and not left.columns() and (numerator := _constant(left)):
            base, power, multiple = _as_power(right)
            return base, -power, numerator / multiple
    return node, 1.0, 1.0


def _constant(node: Node) -> float:
    return float(evaluate_numbers(node, Block(0, 1, {}), {})[0])


def _varies(node: Node) -> bool:
    return node.form == "name" or (
        not node.is_call("mean", "sd") and any(map(_varies, node.children))
    )


def choose_scale(design: Design, link: Link, scale: str | None) -> tuple[Link, list[Note]]:
    """The link that leads to `scale` (for the model's, the identity), and a note that says which.

    None stands for the link's default.
    """
    scale = link.default_scale if scale is None else scale
    wanted = check_choice("scale", scale, ("model", "response")) == "response"
    response, own = design.formula.response, design.response
    if link.generalized:
        if wanted or link.linear:
            return link, []
        own = f"{link.function}({own})"
    elif response is None or response.bare().form == "name":
        return link, []
    undone = link.scale == "response"
    if not wanted:
        other = f"For `{link.name}` itself, use " + option("scale", "response") + "."
        text = f"Values are on the model's scale, `{own}`."
        return Link(own, "model", quantile=link.quantile), [
            Note("model_scale", text, other if undone else "")
        ]
    if not undone:
        raise BetahatError(
            f"`{own}` cannot be undone: only logs, asinh, powers and changes of units can. Use "
            + option("scale", "model")
            + "."
        )
    how = " Means allow for the residuals' spread by smearing." * link.smeared
    return link, [Note("response_scale", f"Values are on the scale of `{link.name}`.{how}")]


def scale_of_errors(design: Design, link: Link, scale: str | None) -> tuple[Link, list[Note]]:
    """`choose_scale`, for a scale on which the response itself can be put."""
    chosen, notes = choose_scale(design, link, scale)
    if link.generalized and not chosen.generalized:
        raise BetahatError(
            f"The errors of a generalised linear model are measured on the scale of `{link.name}` "
            "and by the deviance. Leave out " + option("scale") + "."
        )
    return chosen, notes
