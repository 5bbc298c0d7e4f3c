"""How a fit was asked for, so that it can be made again with changes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from betahat.covariance.spec import SERIAL
from betahat.design.weights import PRECISION
from betahat.errors import BetahatError, suggestion

_OF_THE_ROWS = ("weights", "weight_type", "subset", "cluster", "group", "time")


class Recipe(NamedTuple):
    """The function that made a fit, and its options as they were given."""

    fitter: Callable[..., Any]
    options: Mapping[str, Any]

    def changed(self, new: Mapping[str, Any], lagged: bool) -> dict[str, Any]:
        """The options with `new` ones. Asking for another covariance sets the old one's aside.

        A model that is `lagged` needs its `time` under any covariance.
        """
        old, known = self.options, inspect.signature(self.fitter).parameters
        if unknown := [name for name in new if name not in known]:
            hint = suggestion(unknown[0], old)
            raise BetahatError(f"This kind of fit has no option `{unknown[0]}`. {hint}")
        cov, stale = str(new.get("cov")).upper(), set()
        if "cluster" in new and not (new["cluster"] and old.get("cluster")):
            stale.add("cov")
        if "cov" in new and not cov.startswith("CR"):
            stale.add("cluster")
        if self._serial and cov not in SERIAL and {"cov", "cluster"} & set(new):
            needs_time = lagged or old.get("correlation") or old.get("group")
            stale |= {"lags"} if needs_time else {"lags", "time"}
        if "weights" in new and new["weights"] is None:
            stale.add("weight_type")
        return {name: value for name, value in old.items() if name not in stale} | dict(new)

    def shared(self, *, covariance: bool) -> dict[str, Any]:
        """The options that give another estimator the same rows, and perhaps the `covariance`."""
        names = *_OF_THE_ROWS, *(("cov", "lags") if covariance else ("cov",) * self._serial)
        given = {name: self.options.get(name) for name in names}
        return {name: value for name, value in given.items() if value not in (None, PRECISION.name)}

    @property
    def _serial(self) -> bool:
        return str(self.options.get("cov")).upper() in SERIAL
