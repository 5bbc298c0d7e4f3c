"""The library's advice, which is written for Python, as it would be typed at the command line."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable

# The arguments that the commands take under the same name.
_OPTIONS = (
    "alternative|correlation|cov|criterion|direction|enter|estimand|extrapolate|folds|interval|"
    "max_size|method|remove|scale|split|subset|type|variance"
)
_VALUE = r'"[^"]*"|True|\d+(?:\.\d+)?'
_SETTING = re.compile(rf"(?<![\w`'\"])({_OPTIONS})=({_VALUE})")
_REWORDINGS: tuple[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]], ...] = (
    (re.compile(r'fit\.update\(("[^"]*")\)'), r"\1 as the second formula of `betahat compare`"),
    (re.compile(r"fit\.update\(([^()]*)\)"), r"\1"),
    (re.compile(r"`plot\(fit\)`"), "`betahat fit` with --plot FILE.png --plot-kind residuals"),
    (re.compile(r"common_rows=True \((--common-rows)\)"), r"\1"),
    (re.compile(r", as merge\(a, b\)"), ", or one and --rows"),
    (re.compile(r"`by` or `at`"), "--by or --at"),
    (re.compile(r"(?<=with )`at`(?=[.,])"), "--at"),
    (re.compile(rf"^`({_OPTIONS}|level|reps|seed)`(?= must )"), lambda name: _flag(name[1])),
    (re.compile(r'weights="(equal|proportional)"'), r"--average \1"),
    (re.compile(r"`slopes` or `contrasts`"), "`betahat means` with --slope or --contrasts"),
)
_HYPOTHESIS = re.compile(r'hypothesis\(fit, ((?:"(?:[^"\\]|\\.)*"|, )+)\)')


def as_typed(advice: str) -> str:
    """Such as `--cov HC3` in place of `cov="HC3"`."""
    for pattern, replacement in _REWORDINGS:
        advice = pattern.sub(replacement, advice)
    return _SETTING.sub(_option, _HYPOTHESIS.sub(_test, advice))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _option(setting: re.Match[str]) -> str:
    name, value = setting.groups()
    flag = _flag(name)
    return flag if value == "True" else f"{flag} " + shlex.quote(value.strip('"'))


def _test(call: re.Match[str]) -> str:
    return f"betahat test DATA FORMULA {shlex.join(json.loads(f'[{call[1]}]'))}"
