"""Timing betahat beside its peers, with their answers compared."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

# A job is repeated for about this long, and its best time counts.
SECONDS = 1.5
LONG = 5.0


@dataclass(frozen=True)
class R:
    """R code to time, with the data frame `d` in scope. Its value is the answer."""

    code: str
    data: pl.DataFrame | None = None
    packages: tuple[str, ...] = ()
    setup: str = ""


@dataclass(frozen=True)
class Race:
    """One job. `ours` and each peer give the numbers to compare, or None to skip the comparison.

    Attributes:
        peers: For each name, the peer and how many times faster than it betahat aims to be.
        tolerance: The largest difference allowed, relative to the largest value.
    """

    name: str
    ours: Callable[[], Any]
    peers: Mapping[str, tuple[Callable[[], Any] | R, float]]
    tolerance: float = 1e-7


class AbsentPeerError(Exception):
    """The peer is not installed here."""


def time_python(job: Callable[[], Any]) -> tuple[float, Any]:
    """The best time of several calls, and the answer."""
    time.sleep(0.3)  # the last job's BLAS threads keep spinning for a moment
    times: list[float] = []
    while sum(times) < SECONDS or (len(times) < 3 and min(times) < LONG):
        start = time.perf_counter()
        answer = job()
        times.append(time.perf_counter() - start)
    return min(times), answer


_R_SCRIPT = """
for (name in c({packages}))
  if (!suppressMessages(require(name, character.only = TRUE))) quit(status = 3)
if ("fixest" %in% .packages()) setFixest_nthreads({threads})
data.table::setDTthreads({threads})
if (file.exists("d.csv"))
  d <- data.table::fread("d.csv", data.table = FALSE, stringsAsFactors = TRUE)
{setup}
job <- function() {{ {code} }}
times <- c()
while (sum(times) < {seconds} || (length(times) < 3 && min(times) < {long})) {{
  start <- Sys.time(); answer <- job()
  times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
}}
writeLines(sprintf("%.17g", c(min(times), as.numeric(answer))), "out.txt")
"""


def time_r(job: R) -> tuple[float, Any]:
    """As `time_python`, inside R, so that starting R and loading the data do not count."""
    if not shutil.which("Rscript"):
        raise AbsentPeerError("Rscript is not on the PATH")
    script = _R_SCRIPT.format(
        packages=", ".join(map(json.dumps, ("data.table", *job.packages))),
        threads=os.cpu_count(),
        setup=job.setup,
        code=job.code,
        seconds=SECONDS,
        long=LONG,
    )
    with tempfile.TemporaryDirectory() as folder:
        if job.data is not None:
            job.data.write_csv(Path(folder, "d.csv"))
        Path(folder, "job.R").write_text(script)
        done = subprocess.run(["Rscript", "job.R"], cwd=folder, capture_output=True, text=True)
        if done.returncode == 3:
            raise AbsentPeerError(f"R lacks one of {', '.join(job.packages)}")
        if done.returncode:
            raise RuntimeError(done.stderr)
        seconds, *answer = map(float, Path(folder, "out.txt").read_text().split())
    return seconds, answer or None


def run(race: Race) -> list[dict[str, Any]]:
    """A record for each peer."""
    seconds, answer = time_python(race.ours)
    records = []
    for name, (peer, goal) in race.peers.items():
        try:
            theirs, expected = time_r(peer) if isinstance(peer, R) else time_python(peer)
        except (AbsentPeerError, ImportError) as absence:
            print(f"{race.name}: skipped {name}: {absence}")
            continue
        difference = None
        if answer is not None and expected is not None:
            got, wanted = (np.asarray(each, float).ravel() for each in (answer, expected))
            difference = float(np.abs(got - wanted).max() / np.abs(wanted).max())
        records.append(
            {"job": race.name, "seconds": seconds, "peer": name, "peer_seconds": theirs}
            | {"goal": goal, "difference": difference}
            | {"agrees": difference is None or difference <= race.tolerance}
        )
    return records


def command(*arguments: Any) -> str:
    """Run a whole process, and give what it prints."""
    return subprocess.run(
        list(map(str, arguments)), capture_output=True, text=True, check=True
    ).stdout


def linear_data(rows: int, columns: int, seed: int = 0) -> pl.DataFrame:
    """Normal predictors x1, x2, ... and a response y that depends on them all."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(columns, rows))
    y = 1 + rng.normal(size=columns) @ x + rng.normal(size=rows)
    return pl.DataFrame({"y": y} | {f"x{j + 1}": column for j, column in enumerate(x)})


def additive(columns: int) -> str:
    return "y ~ " + " + ".join(f"x{j + 1}" for j in range(columns))


def record(name: str, records: list[dict[str, Any]]) -> None:
    """Keep the current figures beside the benchmarks, for `page.py`."""
    lines = ",\n".join(json.dumps(each, ensure_ascii=False) for each in records)
    Path(__file__).with_name(name).write_text(f"[\n{lines}\n]\n", encoding="utf-8")
