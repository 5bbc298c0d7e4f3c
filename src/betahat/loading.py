"""Opening a saved model of any kind."""

from __future__ import annotations

import importlib
from typing import Any

from betahat.data.saved import Saved, check_field, read_document
from betahat.data.write import PathLike
from betahat.fit.fit import Fit

# For each kind of model, the module whose `from_saved` builds it. Only that one is imported.
_MODULES = {
    "lm": "betahat.estimators.ols.fit",
    "glm": "betahat.estimators.glm.fit",
    "gls": "betahat.estimators.gls.fit",
    "lmm": "betahat.estimators.mixed.fit",
    "iv": "betahat.estimators.iv.fit",
    "rlm": "betahat.estimators.resistant.fit",
    "rq": "betahat.estimators.quantile.fit",
    "penalized": "betahat.estimators.penalized.storage",
}


def load(path: PathLike) -> Any:
    """Read a saved fit. It predicts and tests as the original did, but has no rows.

    The file is only ever parsed: nothing in it is run.
    """

    def build(saved: Saved) -> Any:
        check_field((model := saved.get("model", str)) in _MODULES, "model")
        built = importlib.import_module(_MODULES[model]).from_saved(saved)
        if isinstance(built, Fit):  # its kind, as well as its formula, decides what is smeared
            check_field(built.link.accepts(len(built.support.smearing)), "smearing")
        return built

    return read_document(path, build)
