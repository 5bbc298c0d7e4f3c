"""Run the benchmarks: `python benchmarks/run.py [WORD ...] [--record]`.

A benchmark is a function `race_*` in a file `bench_*.py` that yields `Race`s. With words, only the
functions whose `file.function` contains one of them run. The exit status is 1 if answers disagree.
"""

from __future__ import annotations

import argparse
import importlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness

FOLDER = Path(__file__).parent
RESULTS = FOLDER / "results.json"


def records(words: list[str]) -> Iterator[dict[str, Any]]:
    for file in sorted(FOLDER.glob("bench_*.py")):
        for name, races in vars(importlib.import_module(file.stem)).items():
            full = f"{file.stem}.{name}"
            if name.startswith("race_") and (not words or any(word in full for word in words)):
                for race in races():
                    yield from ({"group": full} | record for record in harness.run(race))


def line(record: dict[str, Any]) -> str:
    ratio = record["peer_seconds"] / record["seconds"]
    verdict = (
        "DISAGREES" if not record["agrees"] else "met" if ratio >= record["goal"] else "MISSED"
    )
    gap = (
        "not compared" if record["difference"] is None else f"differs by {record['difference']:.0e}"
    )
    return (
        f"{record['job']:<52} {record['seconds']:>9.3g} s  {record['peer']:<22}"
        f"{record['peer_seconds']:>9.3g} s {ratio:>7.2f}x  "
        f"goal {record['goal']:.3g}x {verdict}, {gap}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--record", action="store_true", help=f"update {RESULTS.name}")
    arguments = parser.parse_args()
    found = []
    for record in records(arguments.words):
        print(line(record), flush=True)
        found.append(record)
    if arguments.record:
        groups = {record["group"] for record in found}
        earlier = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else []
        current = [record for record in earlier if record["group"] not in groups] + found
        current.sort(key=lambda record: record["group"])
        harness.record(RESULTS.name, current)
    return int(not all(record["agrees"] for record in found))


if __name__ == "__main__":
    sys.exit(main())
