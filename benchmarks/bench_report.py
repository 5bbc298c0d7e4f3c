"""A report on a large table, from the formula to the page on disk.

No peer writes such a page, so the race is against R's summary and residual plots, which are a part
of it. Run this file alone to hold the report to its limits of ten seconds and 2 MB.
"""

import sys
import tempfile
import time
from pathlib import Path

from harness import R, Race, additive, linear_data

import betahat as bh

ROWS, COLUMNS = 1_000_000, 20
MOST_SECONDS, MOST_BYTES = 10, 2_000_000


def write_report(frame):
    """The coefficients, and the size of the page."""
    fit = bh.lm(additive(COLUMNS), frame)
    with tempfile.TemporaryDirectory() as folder:
        page = bh.report(fit, Path(folder, "report.html"), what_if={"x1": 1})
        return list(fit.coef.values()), page.path.stat().st_size


def race_report():
    frame = linear_data(ROWS, COLUMNS)
    code = f"""
    m <- lm({additive(COLUMNS)}, d); summary(m)
    png("residuals.png"); par(mfrow = c(2, 2)); plot(m); dev.off()
    coef(m)
    """
    yield Race(
        f"report, {ROWS:,} × {COLUMNS}",
        lambda: write_report(frame)[0],
        {"R's summary and plot": (R(code, frame), 2)},
    )


if __name__ == "__main__":
    table = linear_data(ROWS, COLUMNS)
    start = time.perf_counter()  # the first call, so that importing Matplotlib counts
    _, size = write_report(table)
    seconds = time.perf_counter() - start
    print(f"{seconds:.1f} s of {MOST_SECONDS}; {size:,} bytes of {MOST_BYTES:,}")
    sys.exit(seconds > MOST_SECONDS or size > MOST_BYTES)
