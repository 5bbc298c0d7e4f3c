"""Timing betahat beside its peers, with their answers compared."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Patience:
    """How often a job is repeated. Its best time counts.

    Attributes:
        seconds: It is repeated for this long,
        calls: and this many times at least,
        long: unless one call takes more than these seconds.
        limit: R is stopped after these seconds, with `subprocess.TimeoutExpired`.
    """

    seconds: float = 1.5
    calls: int = 3
    long: float = 5.0
    limit: float | None = None


ONCE = Patience(seconds=1e-9, calls=1)


@dataclass(frozen=True)
class R:
    """R code to time, with the data frame `d` in scope. Its value is the answer.

    Attributes:
        data: A table, or a CSV file, in whose folder the code then runs.
        setup: Code that runs first, and is not timed.
    """

    code: str
    data: pl.DataFrame | Path | None = None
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


def time_python(job: Callable[[], Any], patience: Patience) -> tuple[float, Any]:
    """The best time of several calls, and the answer."""
    time.sleep(0.3)  # the last job's BLAS threads keep spinning for a moment
    times: list[float] = []
    while sum(times) < patience.seconds or (
        len(times) < patience.calls and min(times) < patience.long
    ):
        start = time.perf_counter()
        answer = job()
        times.append(time.perf_counter() - start)
    return min(times), answer


_R_START = """
for (name in c({packages}))
  if (!suppressMessages(require(name, character.only = TRUE))) quit(status = 3)
if ("fixest" %in% .packages()) setFixest_nthreads({threads})
setDTthreads({threads})
if (file.exists("{file}")) d <- fread("{file}", data.table = FALSE, stringsAsFactors = TRUE)
{setup}
job <- function() {{ {code} }}
"""
_R_REPEAT = """
times <- c()
while (sum(times) < {seconds} || (length(times) < {calls} && min(times) < {long})) {{
  start <- Sys.time(); answer <- job()
  times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
}}
writeBin(c(min(times), as.numeric(unlist(answer, use.names = FALSE))), "answer.bin")
"""
# Compiling a function that is called once would only slow R down.
_R_PROCESS = """
answer <- eval(body(job))
if (length(answer)) fwrite(as.data.frame(answer), "answer.csv", na = "NaN")
"""


@contextmanager
def _rscript(job: R, ending: str, limit: float | None) -> Iterator[tuple[Callable[[], None], Path]]:
    """A function that runs the job's script with this ending, and the folder that it runs in."""
    if not shutil.which("Rscript"):
        raise AbsentPeerError("Rscript is not on the PATH")
    with tempfile.TemporaryDirectory() as folder:
        file = job.data if isinstance(job.data, Path) else Path(folder, "d.csv")
        if isinstance(job.data, pl.DataFrame):
            job.data.write_csv(file)
        packages = ("data.table", *job.packages)
        start = _R_START.format(
            packages=", ".join(map(json.dumps, packages)),
            threads=os.cpu_count(),
            file=file.name,
            setup=job.setup,
            code=job.code,
        )
        script = Path(folder, "job.R")
        script.write_text(start + ending)

        def process() -> None:
            done = subprocess.run(
                ["Rscript", script], cwd=file.parent, capture_output=True, text=True, timeout=limit
            )
            if done.returncode == 3:
                raise AbsentPeerError(f"R lacks one of {', '.join(packages)}")
            if done.returncode:
                raise RuntimeError(done.stderr)

        yield process, file.parent


def time_r(job: R, patience: Patience) -> tuple[float, Any]:
    """As `time_python`, inside R, so that starting R and loading the data do not count."""
    with _rscript(job, _R_REPEAT.format(**asdict(patience)), patience.limit) as (process, folder):
        process()
        seconds, *answer = np.fromfile(folder / "answer.bin").tolist()
    return seconds, answer or None


def time_r_process(job: R, patience: Patience) -> tuple[float, Any]:
    """As `time_r`, for a whole process that reads the data and writes the answer as CSV."""
    with _rscript(job, _R_PROCESS, patience.limit) as (process, folder):
        answer = folder / "answer.csv"
        answer.unlink(missing_ok=True)
        seconds, _ = time_python(process, patience)
        return seconds, pl.read_csv(answer, infer_schema_length=None) if answer.exists() else None


def time_peer(peer: Callable[[], Any] | R, patience: Patience) -> tuple[float, Any]:
    return time_r(peer, patience) if isinstance(peer, R) else time_python(peer, patience)


def comparison(answer: Any, expected: Any, tolerance: float) -> dict[str, Any]:
    """The largest gap relative to the largest value, and whether it is within the tolerance.

    Tables are read column by column, as R stores them. The same values must be missing in both.
    """
    if answer is None or expected is None:
        return {"difference": None, "agrees": True}
    got, wanted = (np.asarray(each, float).ravel("F") for each in (answer, expected))
    if not np.array_equal(np.isnan(got), np.isnan(wanted)):
        return {"difference": np.inf, "agrees": False}
    got, wanted = got[~np.isnan(got)], wanted[~np.isnan(wanted)]
    difference = float(np.abs(got - wanted).max() / np.abs(wanted).max())
    return {"difference": difference, "agrees": difference <= tolerance}


def agreement(record: Mapping[str, Any]) -> str:
    """A record's comparison, in words."""
    if record["difference"] is None:
        return "not compared"
    return f"{'differs' if record['agrees'] else 'DISAGREES'} by {record['difference']:.0e}"


def run(race: Race) -> Iterator[dict[str, Any]]:
    """A record for each peer."""
    seconds, answer = time_python(race.ours, Patience())
    for name, (peer, goal) in race.peers.items():
        try:
            theirs, expected = time_peer(peer, Patience())
        except (AbsentPeerError, ImportError) as absence:
            print(f"{race.name}: skipped {name}: {absence}")
            continue
        times = {"job": race.name, "seconds": seconds, "peer": name, "peer_seconds": theirs}
        yield times | {"goal": goal} | comparison(answer, expected, race.tolerance)


def growth(
    name: str, job: Callable[[Any], Any], make: Callable[[int], Any], rows: int, goal: float
) -> Race:
    """A job on `make(rows)`, beside ten runs on a tenth of the rows."""
    small = make(rows // 10)

    def tenths() -> None:
        for _ in range(10):
            job(small)

    return Race(name, partial(job, make(rows)), {"ten runs on a tenth": (tenths, goal)})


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
    (FOLDER / f"{name}.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")


def recorded(name: str) -> list[dict[str, Any]]:
    file = FOLDER / f"{name}.json"
    return json.loads(file.read_bytes()) if file.exists() else []
