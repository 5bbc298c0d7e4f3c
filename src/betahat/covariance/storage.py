"""Reading a saved covariance of any kind. Its fields show which kind it is."""

from __future__ import annotations

import numpy as np

from betahat.covariance.covariance import Covariance, SmallSample
from betahat.covariance.estimated import KenwardRoger, Satterthwaite
from betahat.covariance.satterthwaite import ByCluster, Clusters
from betahat.covariance.variability import Bounded, Tabulated, Variability
from betahat.covariance.widened import with_safer
from betahat.data.saved import Saved, check_field
from betahat.linalg.solution import Solution
from betahat.linalg.stacks import Stack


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
            variability=_variability(saved.part("variability"), k),
        )
    return with_safer(found, saved.array("safer", k, None)) if "safer" in saved else found


def _variability(saved: Saved, rank: int) -> Variability:
    """The inverse of `to_saved`. Format version 1 has a full table, or the clusters themselves."""
    mean = saved.array("mean", rank, rank)
    if "triangle" in saved:
        return Tabulated.from_saved(saved, mean)
    if "bound" in saved:
        return Bounded.from_saved(saved, mean)
    if "clusters" not in saved:
        return Tabulated.of(mean, saved.array("covariance", rank**2, rank**2))
    lift, dense = saved.array("lift", None, rank), saved.get("dense", int)
    width, clusters = len(lift), []
    for part in saved.parts("clusters"):
        rows = part.array("rows", None, None, None if "places" in part else width)
        count, height, columns = rows.shape
        places = part.array("places", count, columns).astype(np.intp) if "places" in part else None
        check_field(rows.size and 0 <= dense <= columns, "rows")
        check_field(
            dense == width if places is None else 0 <= places.min() <= places.max() < width,
            "places",
        )
        adjustment = part.array("adjustment", count, height, height)
        stacked = Stack(np.arange(count), rows, places)
        clusters.append(Clusters(stacked, adjustment, part.get("heavy", bool)))
    check_field(clusters, "clusters")
    return ByCluster(mean, lift, saved.array("kernel", width, width), dense, tuple(clusters))
