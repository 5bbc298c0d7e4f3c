"""Reading files: what finding the table and checking its types adds to a bare parser."""

import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import polars as pl
from harness import R, Race, additive, linear_data

import betahat as bh


def means(read, path, **options):
    table = read(path, **options)
    return [table[name].mean() for name in table.columns]


def race_clean(rows=500_000):
    """At 500,000 rows the file has about 200 MB."""
    formula = additive(20)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clean.csv")
        linear_data(rows, 20).write_csv(path)
        yield Race(
            f"read a clean CSV, {rows:,} × 21",
            partial(means, bh.read, path),
            {
                "Polars alone": (partial(means, pl.read_csv, path), 1 / 1.15),
                "pandas": (partial(means, pd.read_csv, path), 2),
            },
        )
        peer = R(f"se(feols({formula}, data.table::fread({str(path)!r})))", packages=("fixest",))
        yield Race(
            f"CSV to summary, {rows:,} × 21",
            lambda: bh.lm(formula, path).table["std_error"],
            {"fread + fixest": (peer, 2)},
        )


def race_streamed(rows=4 * 10**6):
    """The file has about 900 MB, and is not held in memory."""
    with tempfile.TemporaryDirectory() as folder:
        path, formula = Path(folder, "long.csv"), additive(10)
        linear_data(rows, 10).with_columns(site=pl.int_range(rows) % 9973).write_csv(path)
        yield Race(
            f"streamed CSV, clustered, {rows:,} × 10",
            lambda: bh.lm(formula, path, cluster="site").table["estimate"],
            {"itself, unclustered": (lambda: bh.lm(formula, path).table["estimate"], 1 / 1.5)},
        )
        few = additive(3)
        columns = "select = c('y', 'x1', 'x2', 'x3')"
        read = f"data.table::fread({str(path)!r}, {columns})"
        yield Race(
            f"CSV to summary, 4 columns of {rows:,} × 12",
            lambda: bh.lm(few, path).table["std_error"],
            {"fread + fixest": (R(f"se(feols({few}, {read}))", packages=("fixest",)), 2)},
        )


def race_decimal_commas(rows=10**6):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "european.csv")
        linear_data(rows, 9).write_csv(path, separator=";", decimal_comma=True, float_precision=4)
        yield Race(
            f"read semicolons and decimal commas, {rows:,} × 10",
            partial(means, bh.read, path),
            {"pandas, told both": (partial(means, pd.read_csv, path, sep=";", decimal=","), 2)},
        )
