"""The errors and warnings that users see, and the checks of arguments that raise them."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import TypeVar

from betahat.notes import Advice, as_typed, option
from betahat.wording import listing, printable

T = TypeVar("T")


class BetahatError(ValueError):
    """A mistake in the data or the request. The message names the cause and the remedy.

    `str(error)` is an `Advice`, in which any control characters from the data are spelled out.
    """

    def __str__(self) -> str:
        message = self.args[0] if self.args else ""
        return Advice(self._printable(str(message)), self._printable(as_typed(message)))

    _printable = staticmethod(printable)


class FormulaError(BetahatError):
    """A mistake in a formula or an expression. The message shows a caret under its place."""

    @staticmethod
    def _printable(text: str) -> str:
        return "\n".join(map(printable, text.split("\n")))


class CompletelySeparated(BetahatError):
    """Every row is fitted exactly in the limit."""


class BetahatWarning(UserWarning):
    """Something that changes the meaning of a result. The result's `notes` repeat it."""


def warn(message: str) -> None:
    """Give a `BetahatWarning` that points at the user's line rather than at ours."""
    package = os.path.dirname(__file__) + os.sep
    frame, depth = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(printable(message), BetahatWarning, stacklevel=depth)


def without_warnings() -> warnings.catch_warnings[None]:
    """A context for work that would only repeat the warnings that a fit has given already."""
    return warnings.catch_warnings(action="ignore", category=BetahatWarning)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else lists them."""
    from difflib import get_close_matches

    by_case = {option.casefold(): option for option in known}
    if close := get_close_matches(name.casefold()[:200], by_case, n=1):
        return f"Did you mean `{by_case[close[0]]}`?"
    return f"Choose from {listing(by_case.values(), last='or')}." if by_case else ""


def _argument(name: str) -> Advice:
    """An argument's name. Give an `option` for one that the command line calls otherwise."""
    return name if isinstance(name, Advice) else option(name)


def check_choice(name: str, value: T, choices: Collection[T]) -> T:
    """The one of `choices` that `value` spells, in any letter case."""
    for choice in choices:
        if str(choice).casefold() == str(value).casefold():
            return choice
    options = listing(map(repr, choices), last="or", quote="", most=len(choices))
    raise BetahatError(_argument(name) + f" must be {options}, not {value!r}.")


def check_count(name: str, value: object, least: int = 1) -> int:
    """`value` as a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise BetahatError(
            _argument(name) + f" must be a whole number of at least {least}, not {value!r}."
        )
    return int(value)


def check_fraction(name: str, value: object, example: float = 0.95) -> float:
    """`value` as a number strictly between 0 and 1, such as a confidence level."""
    if not isinstance(value, (float, Real)) or not 0 < float(value) < 1:
        raise BetahatError(
            _argument(name) + f" must lie between 0 and 1, such as {example}, not {value!r}."
        )
    return float(value)
