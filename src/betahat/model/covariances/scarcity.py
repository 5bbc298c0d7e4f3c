"""When there are too few clusters to trust a clustered standard error."""

from __future__ import annotations

_FEW_CLUSTERS = 20


def few_clusters(df: float) -> list[str]:
    """A note if one is due, for errors on G − 1 degrees of freedom."""
    if df + 1 >= _FEW_CLUSTERS:
        return []
    return [f"With only {df + 1:.0f} clusters, these intervals tend to be too narrow."]
