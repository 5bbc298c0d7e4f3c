import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import betahat as bh
from betahat import MultivariateNormal

MEAN = np.array([1.0, 2, 0])
COV = np.array([[4.0, 2, 0], [2, 3, 1], [0, 1, 2]])
Y = MultivariateNormal(MEAN, COV, ["a", "b", "c"])


def test_the_density_agrees_with_scipy_in_any_units():
    points, units = np.array([[0, 0, 0], [1, 2, 3.0]]), np.array([1e-9, 1, 1e9])
    expected = stats.multivariate_normal(MEAN, COV).pdf(points)
    assert_allclose(Y.density(points), expected)
    assert_allclose(Y.linear(np.diag(units)).density(points * units), expected)
    assert_allclose(Y.marginal("a").density([0, 1, 2]), stats.norm(1, 2).pdf([0, 1, 2]))


def test_draws_have_the_moments():
    draws = Y.draw(100_000)
    assert draws.columns == ["a", "b", "c"] and draws.equals(Y.draw(100_000))
    assert_allclose(draws.mean().row(0), MEAN, atol=0.03)
    assert_allclose(np.cov(draws.to_numpy().T), COV, atol=0.06)


def test_linear_maps_marginals_and_conditionals():
    a = np.array([[1, -1, 0], [1, 1, 1]])
    mapped, given = Y.linear(a, [5, 0]), Y.conditional({"b": 3})
    assert_allclose(mapped.mean, [4, 3])
    assert_allclose(mapped.cov, a @ COV @ a.T)
    assert_allclose(Y.marginal("c", 0).cov, [[2, 0], [0, 4]])
    assert given.names == ("a", "c")
    assert given.density([0, 1]) * Y.marginal("b").density(3) == pytest.approx(Y.density([0, 3, 1]))


def test_a_singular_distribution_conditions_but_has_no_density():
    triple = MultivariateNormal([0, 0]).linear([[1, 0], [0, 1], [1, 1]])
    fixed = triple.conditional({"y1": 1, "y3": 5})
    assert (triple.rank, fixed.rank, fixed.mean[0]) == (2, 0, pytest.approx(4))
    with pytest.raises(bh.BetahatError, match="singular"):
        triple.density([0, 0, 0])
    with pytest.raises(bh.BetahatError, match="cannot occur together"):
        MultivariateNormal([0]).linear([[1], [2], [3]]).conditional({0: 1, 1: 1})


def test_the_moments_of_a_quadratic_form():
    a = np.array([[1, 0.5, 0], [0.5, 2, 0], [0, 0, -1]])
    form = Y.quadratic_form(a, reps=100_000)
    assert form.mean == pytest.approx(np.trace(a @ COV) + MEAN @ a @ MEAN)
    variance = 2 * np.trace(a @ COV @ a @ COV) + 4 * MEAN @ a @ COV @ a @ MEAN
    assert form.variance == pytest.approx(variance)
    assert_allclose(form.table["simulated"], form.table["exact"], rtol=0.04)
    assert form.df is None and "not chi-squared" in str(form)
    # With a component that does not vary, this is a chi-squared plus a constant.
    assert MultivariateNormal([0, 1], [1, 0]).quadratic_form(np.eye(2)).df is None


def test_cochrans_theorem_for_a_regression(marketing):
    fit = bh.lm("sales ~ TV + radio", marketing.head(20))
    geometry, y = bh.projection(fit), MultivariateNormal(fit.fitted, 4 * np.eye(20))
    rss, fitted = (y.quadratic_form(a) for a in (geometry.residual_maker, geometry.hat / 4))
    assert (rss.df, rss.scale, rss.noncentrality) == (17, pytest.approx(4), 0)
    assert (fitted.df, fitted.noncentrality) == (3, pytest.approx(fit.fitted @ fit.fitted / 4))
    assert y.independent(geometry.hat, geometry.residual_maker)
    assert not y.independent(geometry.hat, np.eye(20))
    assert y.linear(geometry.residual_maker).rank == 17


def test_it_behaves_as_a_result():
    assert str(pickle.loads(pickle.dumps(Y))) == str(Y)
    assert json.loads(json.dumps(Y.to_dict()))["cov"] == COV.tolist()
    with pytest.raises(AttributeError):
        Y.mean = MEAN


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "negative variance"),
        (lambda: MultivariateNormal([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: MultivariateNormal([0, 0], np.eye(3)), "2 × 2"),
        (lambda: MultivariateNormal([0, np.nan]), "missing"),
        (lambda: MultivariateNormal([0, 0], names=["a", "a"]), "distinct"),
        (lambda: Y.marginal("d"), "no component `d`"),
        (lambda: Y.linear([1, 1]), "3 columns"),
        (lambda: Y.density([1, 1]), "3 values"),
        (lambda: Y.conditional({"a": 1, "b": 1, "c": 1}), "Every component"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(bh.BetahatError, match=message):
        call()


@pytest.mark.parametrize("offset", [0, 1e7, 1e9])
@pytest.mark.parametrize("gap", [0, 3])
def test_a_sum_of_squares_about_the_mean_ignores_a_common_offset(offset, gap):
    mean, centring = offset + gap * np.eye(20)[0], np.eye(20) - 1 / 20
    form = MultivariateNormal(mean).quadratic_form(centring)
    noncentrality = gap**2 * 19 / 20
    assert (form.df, form.noncentrality) == (19, pytest.approx(noncentrality, rel=1e-5))
    assert form.mean == pytest.approx(19 + noncentrality, rel=1e-5)
    assert form.draws.mean() == pytest.approx(form.mean, rel=0.02)
