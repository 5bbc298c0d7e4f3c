import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import stats

import betahat as bh


@pytest.fixture(scope="module")
def fit(marketing):
    return bh.lm("sales ~ TV + newspaper + region", marketing)


def test_adjustments_follow_their_definitions(fit):
    from statsmodels.stats.multitest import multipletests

    plain = bh.intervals(fit).table
    assert plain.equals(fit.table[1:])
    for adjust in ("bonferroni", "holm"):
        table = bh.intervals(fit, adjust=adjust).table
        assert table["p_value"].to_list() == approx(
            multipletests(plain["p_value"], method=adjust)[1]
        )
        wider = bh.intervals(fit, level=1 - 0.05 / len(plain)).table
        assert table["conf_low"].to_list() == approx(wider["conf_low"].to_list())
    scheffe, region = (
        bh.intervals(fit, terms="region", adjust="scheffe"),
        bh.confidence_region(fit, "region"),
    )
    assert scheffe.table["conf_high"].to_list() == approx(region.table["conf_high"].to_list())
    t, m = scheffe.table["statistic"].to_numpy(), scheffe.size
    assert scheffe.table["p_value"].to_list() == approx(stats.f.sf(t**2 / m, m, fit.df_resid))


def test_aliased_columns_are_not_in_the_family(marketing):
    with pytest.warns(bh.BetahatWarning):
        fit = bh.lm("sales ~ TV + I(2*TV) + newspaper", marketing)
    found = bh.intervals(fit, adjust="holm").table.drop_nans()
    expected = bh.intervals(bh.lm("sales ~ TV + newspaper", marketing), adjust="holm").table
    assert found.drop("term").to_numpy() == approx(expected.drop("term").to_numpy())


@pytest.mark.parametrize("options", [{}, {"cov": "HC3"}, {"cov": "CR2", "cluster": "site"}])
def test_the_boundary_is_where_the_joint_test_rejects(marketing, options):
    data = marketing.with_columns(site=pl.int_range(pl.len()) % 9)
    fit = bh.lm("sales ~ TV + radio", data, **options)
    region = bh.confidence_region(fit, ["radio", "Intercept"], level=0.9)
    for point in region.boundary[::40]:
        assert bh.hypothesis(fit, K=[[0, 0, 1], [1, 0, 0]], m=point).p_value == approx(0.1)
        assert region.contains({"Intercept": point[1], "radio": point[0]})
        assert not region.contains(point + 1e-4 * (point - region.center))
    with pytest.raises(bh.BetahatError, match="each of"):
        region.contains([1.0])


def test_simultaneous_intervals_cover_as_a_family():
    """Over 600 samples a share near 0.9 has a standard error of 0.012."""
    rng = np.random.default_rng(3)
    x, beta = rng.normal(size=(4, 30)), np.array([1.0, 0, -2, 0])
    columns, covered = dict(zip("abcd", x, strict=True)), []
    for _ in range(600):
        fit = bh.lm("y ~ .", columns | {"y": beta @ x + rng.normal(size=30)})
        tables = [
            bh.intervals(fit, level=0.9, adjust=a).table for a in ("none", "bonferroni", "scheffe")
        ]
        inside = [
            ((t["conf_low"].to_numpy() < beta) & (beta < t["conf_high"].to_numpy())).all()
            for t in tables
        ]
        holm = bh.intervals(fit, adjust="holm").table["p_value"].to_numpy()
        region = bh.confidence_region(fit, list("abcd"), level=0.9)
        covered.append([*inside, (holm[beta == 0] > 0.1).all(), region.contains(beta)])
    none, bonferroni, scheffe, holm, region = np.mean(covered, axis=0)
    assert none < 0.75
    assert [bonferroni, holm, region] == approx([0.9] * 3, abs=0.036)
    assert scheffe > bonferroni
