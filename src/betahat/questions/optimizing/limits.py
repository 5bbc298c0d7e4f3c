"""Notes on the bounds and constraints that are active at an optimum."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from betahat.arrays import Array
from betahat.errors import BetahatError
from betahat.notes import Note, option
from betahat.questions.optimizing.problem import AllocationProblem, Unbounded
from betahat.wording import amount, listing


def spelled(allocation: Mapping[str, float], quote: str = "") -> str:
    """Every amount in a sentence: "TV 100 and radio 50"."""
    return listing(
        (f"{quote}{name}{quote} {amount(value)}" for name, value in allocation.items()),
        quote="",
        most=len(allocation),
    )


def _binding(problem: AllocationProblem, point: Array, extrapolate: bool) -> Iterator[str]:
    """The limits that the answer has reached."""
    limits = {"its lower bound": problem.bounds.low, "its upper bound": problem.bounds.high}
    if not extrapolate:
        limits["the smallest in the data"], limits["the largest in the data"] = problem.seen
    for j, (name, x) in enumerate(zip(problem.names, point, strict=True)):
        slack = 1e-9 * problem.scale[j]
        if reached := [what for what, ends in limits.items() if abs(x - ends[j]) <= slack]:
            yield f"`{name}` is at {amount(x)}, {reached[0]}"
    if not extrapolate and problem.unusualness(point) > 1 - 1e-5:
        yield "the combination is as unusual as any in the data"


def _assumed(problem: AllocationProblem, point: Array) -> str:
    """Where the model must still hold for a point to be trusted; nothing if within the data."""
    beyond = []
    for name, x, low, high in zip(problem.names, point, *problem.seen, strict=True):
        if x > high:
            times = f"{amount(x / high, 2)} times" if x > 1.1 * high > 0 else "above"
            beyond.append(f"`{name}` {times} the largest seen ({amount(high)})")
        elif x < low:
            beyond.append(f"`{name}` below the smallest seen ({amount(low)})")
    if beyond:
        return f"with {listing(beyond, quote='')}"
    unusual = problem.unusualness(point) > 1 + 1e-8
    return "for a combination unlike any in the data" if unusual else ""


def _declined(problem: AllocationProblem, point: Array) -> Iterator[Note]:
    """What the answer would have been without the guard, if that is better."""
    try:
        free = problem.unguarded()
    except Unbounded:
        yield Note(
            "unbounded", f"Beyond the data, the model lets `{problem.goal.label}` keep improving."
        )
        return
    except BetahatError:  # the model has too few predictions out there to compare with
        return
    here, there = problem.goal(np.array([point, free]))[0]
    if problem.sign * (there - here) > 1e-9 * abs(here) and (assumed := _assumed(problem, free)):
        yield Note(
            "better_beyond",
            "Beyond the data, the model would choose "
            f"{spelled(dict(zip(problem.names, free, strict=True)), '`')} and promise "
            f"{amount(there)}. That assumes it still holds {assumed}.",
            "To allow that, use " + option("extrapolate", True) + ".",
        )


def limit_notes(problem: AllocationProblem, point: Array, extrapolate: bool) -> Iterator[Note]:
    """What limits the answer `point`, and what going beyond the data assumes or would gain."""
    if binding := "; ".join(_binding(problem, point, extrapolate)):
        yield Note("binding", f"What limits the answer: {binding}.")
    if not extrapolate:
        yield from _declined(problem, point)
    elif assumed := _assumed(problem, point):
        yield Note("assumed_beyond", f"This assumes that the model still holds {assumed}.")
