"""Correct digits on NIST's linear regression sets: `python benchmarks/accuracy.py FOLDER`.

FOLDER has a CSV file for each set (`filip.csv`), with the columns y and x (or x1, x2, ...), and
`certified.json`, which maps each set's name to its certified `coef`. The digits are those of the
worst coefficient, and go to `accuracy.json`.
"""

import json
import sys
import warnings
from pathlib import Path

import harness
import numpy as np
import polars as pl
from sklearn.linear_model import LinearRegression
from statsmodels.api import OLS

import betahat as bh

DEGREES = {"Pontius": 2, "Filip": 10} | {f"Wampler{k}": 5 for k in range(1, 6)}


def digits(found, certified):
    error = np.abs(np.asarray(found, float) / np.array(certified, float) - 1).max()
    return 0.0 if np.isnan(error) else round(float(np.clip(-np.log10(error + 1e-300), 0, 15)), 1)


def compare(name, data, certified):
    intercept, degree = not name.startswith("NoInt"), DEGREES.get(name)
    formula = (
        f"y ~ {f'poly(x, {degree}, raw=TRUE)' if degree else '.'}{'' if intercept else ' + 0'}"
    )
    y, x = data["y"].to_numpy(), data.drop("y").to_numpy().astype(float)
    x = x ** np.arange(1, degree + 1) if degree else x
    learned = LinearRegression(fit_intercept=intercept).fit(x, y)
    found = {
        "betahat": bh.lm(formula, data).table["estimate"],
        "R": harness.time_r(harness.R(f"coef(lm({formula}, d))", data), harness.ONCE)[1],
        "statsmodels": OLS(y, np.column_stack([np.ones(len(y)), x]) if intercept else x)
        .fit()
        .params,
        "scikit-learn": [learned.intercept_] * intercept + list(learned.coef_),
    }
    return {"set": name} | {tool: digits(values, certified) for tool, values in found.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    records = [
        compare(name, bh.read(folder / f"{name.lower()}.csv"), known["coef"])
        for name, known in json.loads((folder / "certified.json").read_text()).items()
    ]
    harness.record("accuracy", records)
    print(pl.DataFrame(records))
