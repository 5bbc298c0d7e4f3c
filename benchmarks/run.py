"""Run the benchmarks: `python benchmarks/run.py [WORD ...] [--record]`.

A benchmark is a function `race_*` in a file `bench_*.py` that yields `Race`s. With words, only the
functions whose `file.function` contains one of them run. The exit status is 1 if answers disagree.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import harness


def groups() -> dict[str, Callable[[], Iterator[harness.Race]]]:
    return {
        f"{file.stem}.{name}": races
        for file in sorted(harness.FOLDER.glob("bench_*.py"))
        for name, races in vars(importlib.import_module(file.stem)).items()
        if name.startswith("race_")
    }


def line(record: dict[str, Any]) -> str:
    ratio = record["peer_seconds"] / record["seconds"]
    return (
        f"{record['job']:<52} {record['seconds']:>9.3g} s  {record['peer']:<22}"
        f"{record['peer_seconds']:>9.3g} s {ratio:>7.2f}x  goal {record['goal']:.3g}x "
        f"{'met' if ratio >= record['goal'] else 'MISSED'}, {harness.agreement(record)}"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--record", action="store_true", help="update results.json")
    arguments, known, found = parser.parse_args(), groups(), []
    for group, races in known.items():
        if not arguments.words or any(word in group for word in arguments.words):
            for race in races():
                for record in harness.run(race):
                    print(line(record), flush=True)
                    found.append({"group": group} | record)
    if arguments.record:
        untouched = known.keys() - {record["group"] for record in found}
        earlier = [each for each in harness.recorded("results") if each["group"] in untouched]
        harness.record("results", sorted(earlier + found, key=lambda record: record["group"]))
    return int(not all(record["agrees"] for record in found))


if __name__ == "__main__":
    sys.exit(main())
