import datetime
import decimal
import enum
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import betahat as bh
from betahat.data.opening import as_source
from betahat.data.summaries import quantiles, run

FORMULA = "body_mass_g ~ species * sex + bill_length_mm + year"
FORMS = {
    "pandas": lambda d: d.to_pandas(),
    "pandas, nullable": lambda d: d.to_pandas().convert_dtypes(),
    "pandas, Arrow": lambda d: d.to_pandas(use_pyarrow_extension_array=True),
    "pandas, objects": lambda d: d.to_pandas().astype(object),
    "pandas, categories": lambda d: d.to_pandas().astype({"sex": "category"}),
    "Arrow": lambda d: d.to_arrow(),
    "Arrow, chunks": lambda d: pa.concat_tables([d[:99].to_arrow(), d[99:].to_arrow()]),
    "lists": lambda d: d.to_dict(as_series=False),
    "arrays": lambda d: {column.name: column.to_numpy() for column in d},
    "masked": lambda d: (
        d.to_dict() | {"body_mass_g": np.ma.masked_equal(d["body_mass_g"].fill_null(-9), -9)}
    ),
    "categorical": lambda d: d.cast({"sex": pl.Categorical, "year": pl.Int16}),
    "lazy": lambda d: d.lazy(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_table_gives_the_same_fit(form, penguins):
    fit, expected = bh.lm(FORMULA, FORMS[form](penguins)), bh.lm(FORMULA, penguins)
    assert fit.table.equals(expected.table)
    assert fit.notes == expected.notes
    assert fit.predict(keep="sex").table["sex"].to_list() == penguins["sex"].to_list()


@pytest.mark.parametrize(
    "times",
    [
        pd.to_datetime(["2024-01-01", "2024-01-03", None, "2024-01-09"]),
        pd.Series(pd.to_datetime(["2024-01-01", "2024-01-03", None, "2024-01-09"], utc=True)),
        pl.Series([datetime.timedelta(days) for days in (1, 3, 5, 9)]).scatter(2, None),
        [decimal.Decimal("1.5"), decimal.Decimal("3.5"), None, decimal.Decimal("9.5")],
    ],
)
def test_times_count_in_days(times):
    fit = bh.lm("y ~ t", {"t": times, "y": [1, 2, 7, 6]})
    assert fit.coef["t"] == pytest.approx(np.polyfit([1, 3, 9], [1, 2, 6], 1)[0])


def test_spacing_and_unicode_form_make_no_new_level():
    labels = ["caf\u00e9", " cafe\u0301", "iced  tea", "iced\u00a0tea ", ""]
    fit = bh.lm("y ~ g", {"g": labels, "y": [1, 2, 4, 7, 9]})
    assert fit.coef == pytest.approx({"Intercept": 1.5, "g[iced tea]": 4})


def test_long_identifiers_stay_apart():
    ids = 2**60 + np.arange(6) % 2
    assert len(bh.lm("y ~ factor(id)", {"id": ids, "y": [1, 5, 2, 6, 4, 9]}).coef) == 2


def test_quantiles_by_blocks_are_exact(block_rows):
    rng, chances = np.random.default_rng(0), [0, 0.1, 1 / 3, 0.5, 0.999, 1]
    for rows in (100, 700, 5000):
        block_rows(rows)
        for x in (rng.normal(size=4001), rng.poisson(1, 4000) * 1.0, np.arange(4000.0), np.ones(1)):
            found = run(
                quantiles(lambda b: b.columns["x"], chances), as_source({"x": x}).select("x")
            )
            np.testing.assert_allclose(found, np.quantile(x, chances), rtol=1e-14)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ones((3, 2)), "must be a path"),
        ("absent.csv", "absent.csv"),
        ("absent/*.csv", "no data files"),
        ({"y": [1, 2], "x": [[1], [2]]}, "`x` holds values of type List"),
        (pd.DataFrame([[1, 2, 3]], columns=list("yxx")), "More than one column is called `x`"),
    ],
)
def test_what_is_not_a_table_is_refused(data, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.lm("y ~ x", data)


Y = [1.0, 3.0, 2.0, 5.0, 4.0]
DAYS = pd.date_range("2024-01-01", periods=5)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (["a", "b", pd.NA, "a", "b"], ["a", "b", None, "a", "b"]),
        ([True, False, pd.NA, True, False], [1, 0, None, 1, 0]),
        ([pd.NaT, *DAYS[1:]], [None, *DAYS[1:]]),
        (list(DAYS.to_numpy().astype("M8[ns]")), DAYS.to_series()),
        (DAYS.to_period("D").to_series(), DAYS.to_series()),
        ([decimal.Decimal("0.5"), 1.5, 2, 4.5, 7], [0.5, 1.5, 2, 4.5, 7]),
    ],
)
def test_items_of_other_libraries_keep_their_meaning(given, meant):
    found, expected = (bh.lm("y ~ x", {"y": Y, "x": x}).coef for x in (given, meant))
    assert found == pytest.approx(expected)


Size = enum.Enum("Size", {"small": "small", "large": "large"}, type=str)


@pytest.mark.parametrize(
    ("given", "dtype", "meant"),
    [
        ([1, "1", 2, "2"], object, ["1", "1", "2", "2"]),
        ([1, "1", 2, "2"], "category", ["1", "1", "2", "2"]),
        ([*Size, *Size], object, ["small", "large"] * 2),
        ([*Size, None, Size.small], object, ["small", "large", None, "small"]),
        ([0, 0, 3, 5], "Sparse[int]", [0, 0, 3, 5]),
    ],
)
def test_unusual_pandas_columns_fit_as_their_values_do(given, dtype, meant):
    y = np.random.default_rng(0).normal(size=12)
    frame = pd.DataFrame({"y": y, "x": pd.Series(given * 3, dtype=dtype)})
    expected = bh.lm("y ~ factor(x)", {"y": y, "x": meant * 3})
    assert bh.lm("y ~ factor(x)", frame).coef == pytest.approx(expected.coef)


def test_changing_a_table_in_place_leaves_other_results_alone():
    data = {"y": [1.0, 3.0, 2.0, 5.0], "g": ["a", " a", "b", "b"]}
    expected = bh.lm("y ~ g", data).table.to_dicts()
    table = bh.lm("y ~ g", data).table
    table[0, "term"] = "changed"
    table.extend(table.clone()).drop_in_place("term")
    assert bh.lm("y ~ g", data).table.to_dicts() == expected


def test_a_pandas_column_of_lists_is_refused():
    with pytest.raises(bh.BetahatError, match="`x` holds values of type List"):
        bh.lm("y ~ x", pd.DataFrame({"y": Y, "x": [[1]] * 5}))


def test_series_in_different_orders_are_not_paired_by_place():
    x = pd.Series([4.0, 1.0, 3.0, 2.0, 9.0])
    with pytest.raises(bh.BetahatError, match="different orders"):
        bh.lm("y ~ x", {"y": pd.Series(Y), "x": x.sort_values()})


def test_bins_of_pandas_are_carried_to_a_file(tmp_path):
    frame = pd.DataFrame({"y": Y, "bin": pd.cut([1, 2, 3, 4, 5], [0, 2, 5])})
    bh.lm("y ~ bin", frame).predict(keep="bin", output=tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv")["bin"][0] == "(0, 2]"


def test_pandas_needs_no_pyarrow():
    script = f"""
import sys
class Absent:
    def find_spec(name, *rest):
        if name == "pyarrow":
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent)
import pandas as pd, betahat as bh
frame = pd.read_csv(bh.example("penguins")).convert_dtypes().astype({{"sex": "category"}})
print(bh.lm({FORMULA!r}, frame).predict(frame, keep=["species", "sex"]).to_pandas().shape)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "(344, 7)\n", done.stderr
