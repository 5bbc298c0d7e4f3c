"""Distributions: histograms of draws, and the curves that theory gives for them."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from betahat.arrays import Array


def edges(*samples: Array, bins: int = 40) -> Array:
    """Bins over nearly all of each sample. A few wild draws would squeeze the rest into one."""
    finite = [values[np.isfinite(values)] for values in samples]
    ends = [np.quantile(values, [0.001, 0.999]) for values in finite if values.size]
    low, high = (np.min(ends), np.max(ends)) if ends else (0.0, 0.0)
    pad = 0 if high - low > 1e-12 * abs(high) else 0.01 * abs(high) or 0.5
    return np.linspace(low - pad, high + pad, bins + 1)


def heights(values: Array, bins: Array) -> Array:
    """A histogram as a density, in which draws beyond the bins still count."""
    values = values[np.isfinite(values)]
    return np.asarray(np.histogram(values, bins)[0] / np.diff(bins) / max(len(values), 1))


def without_heights(axes: Axes) -> None:
    """Leave out the vertical scale, where only the shape has a meaning."""
    axes.set_yticks([])
    axes.set_ylim(bottom=0)
    axes.spines["left"].set_visible(False)


def normal_density(x: Array, mean: float, sd: float) -> Array:
    return np.asarray(np.exp(-(((x - mean) / sd) ** 2) / 2) / (sd * np.sqrt(2 * np.pi)))


def chi_squared_heights(bins: Array, df: float, noncentrality: float = 0.0) -> Array:
    """The mean density in each bin, which stays finite where the density itself does not."""
    x = np.maximum(bins, 0)
    below = special.chndtr(x, df, noncentrality) if noncentrality else special.chdtr(df, x)
    return np.asarray(np.diff(below) / np.diff(bins))
