"""Notes on a result, and advice that is worded for Python and for the command line."""

from __future__ import annotations

import json
import shlex
from typing import Any

# The functions that the command line has under another name.
_COMMANDS = {
    "lm": "`betahat fit`",
    "glm": "`betahat fit --family`",
    "lmm": "`betahat mixed`",
    "rlm": "`betahat robust`",
    "rq": "`betahat quantile`",
    "hypothesis": "`betahat test`",
    "what_if": "`betahat what-if`",
    "stepwise": "--method both",
    "rank": "`betahat cv`",
}


class Advice(str):
    """Text that mentions code. It reads as Python, and `typed` is its command-line form.

    Join it to other text with `+`, which keeps both forms. An f-string keeps only Python's.
    """

    typed: str

    def __new__(cls, python: str, typed: str | None = None) -> Advice:
        advice = super().__new__(cls, python)
        advice.typed = as_typed(python) if typed is None else typed
        return advice

    def __add__(self, other: str) -> Advice:
        return Advice(f"{self}{other}", self.typed + as_typed(other))

    def __radd__(self, other: str) -> Advice:
        return Advice(f"{other}{self}", as_typed(other) + self.typed)


class Note(Advice):
    """A sentence or two on something that needs a look. As a string, it includes its remedy.

    Attributes:
        code: What kind of note it is, such as "aliased". Programs test this, never the words.
        text: What was found, without any code, so that a client can read it.
        remedy: What the analyst can do about it; empty if there is nothing to do.
    """

    code: str
    text: str
    remedy: Advice

    def __new__(cls, code: str, text: str, remedy: str = "") -> Note:
        whole = Advice(text) + " " + remedy if remedy else Advice(text)
        note = str.__new__(cls, whole)
        note.code, note.text, note.remedy, note.typed = code, text, Advice(remedy), whole.typed
        return note

    def __getnewargs__(self) -> tuple[str, str, str]:  # type: ignore[override]
        return self.code, self.text, self.remedy


def as_typed(text: str) -> str:
    """Any text as the command line shows it."""
    return text.typed if isinstance(text, Advice) else str(text)


def command(function: str) -> Advice:
    """A function's name, which the command line shows as its own way to do the same."""
    return Advice(f"`{function}`", _COMMANDS[function])


def option(name: str, value: Any = None, *, flag: str | None = None) -> Advice:
    """An argument: `cov="HC3"` and `--cov HC3`, or without a value `cov` and `--cov`.

    `flag` is the command line's name for it, where that differs.
    """
    flag = flag or f"--{name.replace('_', '-')}"
    if value is None:
        return Advice(f"`{name}`", flag)
    if value is True:
        return Advice(f"{name}=True", flag)
    spelled = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value
    return Advice(f"{name}={spelled}", f"{flag} {shlex.quote(str(value))}")
