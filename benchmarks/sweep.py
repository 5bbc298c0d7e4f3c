"""Every function and command on an awkward table, at three sizes: `python benchmarks/sweep.py`.

The table has text, missing values and weights, and the model a spline and an interaction. Functions
take it as a pandas DataFrame, and commands as a CSV file, in a process of their own.
"""

import shlex
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import harness
import numpy as np
import polars as pl

import betahat as bh

SIZES = (1000, 100_000, 1_000_000)
MODEL = "y ~ g * x1 + ns(x2, df=3) + x3 + x4 + x5 + a"
PLAIN = "y ~ x1 + x3 + x4 + g"

# A function of a fit is timed with the fit, which the first row gives alone.
FUNCTIONS = {
    "lm": lambda fit, d: fit().table,
    "predict": lambda fit, d: fit().predict(d, interval="prediction"),
    "save, load": lambda fit, d: (fit().save(d.attrs["file"]), bh.load(d.attrs["file"])),
    "add_rows": lambda fit, d: bh.add_rows(fit(), d),
    "lm, CR2": lambda fit, d: fit(cov="CR2", cluster="site").table,
    "hypothesis": lambda fit, d: bh.hypothesis(fit(), "x3 = x4"),
    "estimate": lambda fit, d: bh.estimate(fit(), "x3 / x4"),
    "compare": lambda fit, d: bh.compare((full := fit()).update(". ~ . - x4"), full),
    "compare_groups": lambda fit, d: bh.compare_groups(
        *(bh.lm(PLAIN, d, subset=f"a == {a}") for a in "01")
    ),
    "anova": lambda fit, d: bh.anova(fit(), type=3),
    "intervals": lambda fit, d: bh.intervals(fit(), adjust="holm"),
    "confidence_region": lambda fit, d: bh.confidence_region(fit(), ["x3", "x4"]),
    "bootstrap, 200 fits": lambda fit, d: bh.bootstrap(fit(), reps=200),
    "means": lambda fit, d: bh.means(fit(), "g"),
    "contrasts": lambda fit, d: bh.contrasts(fit(), "g"),
    "slopes": lambda fit, d: bh.slopes(fit(), "x1", by="g"),
    "influence": lambda fit, d: bh.influence(fit()),
    "vif": lambda fit, d: bh.vif(fit()),
    "check": lambda fit, d: bh.check(fit()),
    "cv": lambda fit, d: bh.cv(fit()),
    "holdout": lambda fit, d: bh.holdout(fit()),
    "score": lambda fit, d: bh.score(fit(), d),
    "rank": lambda fit, d: bh.rank(full := fit(), full.update(". ~ . - x4")),
    "best_subsets": lambda fit, d: bh.best_subsets(MODEL, d).best,
    "stepwise": lambda fit, d: bh.stepwise(MODEL, d).best,
    "lasso": lambda fit, d: bh.lasso(MODEL, d),
    "elastic_net": lambda fit, d: bh.elastic_net(MODEL, d),
    "ridge": lambda fit, d: bh.ridge(MODEL, d),
    "gls": lambda fit, d: bh.gls(MODEL, d, correlation="exchangeable", group="site"),
    "iv": lambda fit, d: bh.iv(MODEL, d, endogenous="a", instruments="x6"),
    "adjust": lambda fit, d: bh.adjust(MODEL, d, exposure="a"),
    "treatment_effect": lambda fit, d: bh.treatment_effect(PLAIN, d, treatment="a"),
    "sensitivity": lambda fit, d: bh.sensitivity(fit(), "a"),
    "explore": lambda fit, d: bh.explore(d),
    "explain": lambda fit, d: bh.explain(fit()),
    "what_if": lambda fit, d: bh.what_if(fit(), {"x2": 1}),
    "optimize": lambda fit, d: bh.optimize(fit(), over=["x2", "x3"], total=2),
    "projection": lambda fit, d: bh.projection(fit()),
    "side_by_side": lambda fit, d: str(bh.side_by_side(fit(), fit(cov="HC1"))),
    "plot": lambda fit, d: bh.plot(fit(), "residuals"),
    "report": lambda fit, d: bh.report(fit(), d.attrs["file"].with_suffix(".html")),
}
COMMANDS = {
    "fit": "{data} {model} --save {saved}",
    "predict": "{saved} {data} -o {out}.csv",
    "merge": "{saved} --rows {data}",
    "explore": "{data}",
    "explain": "{data} {model}",
    "what-if": "{data} {model} --add x2=1",
    "optimize": "{data} {model} --over x2 x3 --total 2",
    "anova": "{data} {model}",
    "test": "{data} {model} 'x3 = x4'",
    "compare": "{data} '{plain} + x5' {model}",
    "means": "{data} {model} g",
    "bootstrap": "{data} {model} --reps 200",
    "check": "{data} {model}",
    "influence": "{data} {model} -o {out}.csv",
    "cv": "{data} {model}",
    "select": "{data} {model}",
    "lasso": "{data} {model}",
    "ridge": "{data} {model}",
    "gls": "{data} {model} --correlation exchangeable --group site",
    "iv": "{data} {model} --endogenous a --instruments x6",
    "adjust": "{data} {model} --exposure a",
    "effect": "{data} '{plain}' --treatment a",
    "table": "{data} {model} '{plain}'",
    "report": "{data} {model} -o {out}.html",
}


def awkward(rows):
    frame, rng = harness.linear_data(rows, 6, seed=5), np.random.default_rng(6)
    return frame.with_columns(
        frame["x5"].clone().scatter(rng.integers(rows, size=rows // 50), None),
        g=rng.choice(["north", "south", "east", "west", "centre"], rows),
        a=(frame["x6"] + rng.normal(size=rows) > 0).cast(pl.Int64),
        site=rng.integers(100, size=rows),
        w=rng.uniform(0.5, 2, rows),
    )


def timings(rows, folder, words):
    frame, program = awkward(rows), Path(sys.executable).with_name("betahat")
    table = frame.to_pandas()
    table.attrs["file"] = folder / "fit.json"
    frame.write_csv(folder / "data.csv", float_precision=6)
    paths = {"data": folder / "data.csv", "saved": folder / "saved.json", "out": folder / "out"}
    parts = {name: shlex.quote(str(part)) for name, part in (paths | {"model": MODEL}).items()}
    fit = partial(bh.lm, MODEL, table, weights="w")
    jobs = {name: partial(job, fit, table) for name, job in FUNCTIONS.items()}
    for name, line in COMMANDS.items():
        arguments = shlex.split(line.format(plain=PLAIN, **parts))
        jobs[f"betahat {name}"] = partial(harness.command, program, name, *arguments)
    for name, job in jobs.items():
        if not words or name in words:
            yield name, harness.time_python(job)[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore", bh.BetahatWarning)
    harness.SECONDS, harness.LONG = 0.1, 0.7
    words, found = [word for word in sys.argv[1:] if word != "--record"], {}
    for rows in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            for name, seconds in timings(rows, Path(folder), words):
                found.setdefault(name, {"job": name})[f"{rows:,} rows"] = seconds
                print(f"{name:<24}{rows:>10,}{seconds:>10.3f} s", flush=True)
    if "--record" in sys.argv:
        harness.record("sweep.json", list(found.values()))
