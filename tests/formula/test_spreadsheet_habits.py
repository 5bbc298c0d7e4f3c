"""Conditions written as a spreadsheet's user would write them."""

import datetime

import polars as pl
import pytest

import betahat as bh

DAYS = [datetime.date(year, 6, 1) for year in range(1995, 2005)]
DATA = pl.DataFrame({"day": DAYS, "x": range(10), "y": [n * n % 7 for n in range(10)]})


@pytest.mark.parametrize(
    "subset", ["day >= 2000", "day >= 2000-01-01", "1/1/2000 < day", "x > 0 & day < 20000101"]
)
def test_a_date_without_quotes_is_refused(subset):
    with pytest.raises(bh.BetahatError, match="`day` holds dates"):
        bh.lm("y ~ x", DATA, subset=subset)
    with pytest.raises(bh.BetahatError, match="`day` holds dates"):
        bh.lm("y ~ x", DATA).predict(DATA, subset=subset)


def test_a_quoted_date_and_a_count_of_days_agree():
    assert [bh.lm("y ~ x", DATA, subset=f"day >= {at}").n for at in ("'2000-01-01'", 10957)] == [
        5,
        5,
    ]


def test_a_percentage_is_explained():
    with pytest.raises(bh.BetahatError, match="as a fraction"):
        bh.lm("y ~ x", DATA, subset="x > 5%")
