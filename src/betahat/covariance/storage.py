"""Reading a saved covariance of any kind. Its fields show which kind it is."""

from __future__ import annotations

from betahat.covariance.covariance import Covariance, SmallSample
from betahat.covariance.estimated import KenwardRoger, Satterthwaite
from betahat.covariance.satterthwaite import variability_from_saved
from betahat.covariance.widened import with_safer
from betahat.data.saved import Saved, check_field
from betahat.linalg.solution import Solution


def covariance_from_saved(saved: Saved, solution: Solution) -> Covariance:
    """The inverse of `Covariance.to_saved`."""
    k = solution.rank
    root, undefined = (
        saved.array(name, k, None) if name in saved else None for name in ("root", "undefined")
    )
    df, scale = saved.number("df", finite=False), saved.number("scale", finite=False)
    check_field(df >= 0 and not scale < 0, "covariance")
    names = saved.get("name", str), saved.get("description", str)
    parts = (*names, int(df) if df.is_integer() else df, scale, root, undefined)
    if "sensitivities" in saved:
        return (Satterthwaite if root is None else KenwardRoger)(
            *parts,
            sensitivities=saved.array("sensitivities", None, k * k).reshape(-1, k, k),
            solution=solution,
            shortfall=saved.array("shortfall", k, k) if "shortfall" in saved else None,
        )
    between = saved.number("between") if "between" in saved else 0.0
    found = Covariance(*parts, between=between)
    if "variability" in saved:
        check_field(root is not None, "covariance")
        found = SmallSample(
            *parts,
            between=between,
            variability=variability_from_saved(saved.part("variability"), k),
        )
    return with_safer(found, saved.array("safer", k, None)) if "safer" in saved else found
