import polars as pl
import pytest
from numpy.testing import assert_allclose

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")


@pytest.fixture(scope="module")
def nests(penguins):
    """Each species and sex has its own nests, of unequal sizes."""
    birds = penguins.drop_nulls().rename({"body_mass_g": "y", "flipper_length_mm": "x"})
    return birds.with_columns(
        colony=pl.format("{}-{}", "species", "island"),
        nest=pl.format("{}-{}-{}-{}", "species", "island", "sex", "year"),
    )


def estimates(result):
    return result.table["estimate"].to_numpy()


# The first row of emmeans(lm(formula), term, weights = ).
@pytest.mark.parametrize(
    ("formula", "term", "weights", "expected"),
    [
        ("y ~ species + nest + x", "species", "equal", (3973.87090233, 41.198596840)),
        ("y ~ species + nest + x", "species", "proportional", (3967.10233158, 40.207704620)),
        ("y ~ species * sex + nest + x", "sex", "equal", (3945.41756781, 25.354901012)),
        ("y ~ species * sex + nest + x", "sex", "proportional", (3952.86245361, 23.896337229)),
        ("y ~ species + colony + nest", "species", "equal", (3705.72420635, 25.430282934)),
        ("y ~ species + colony + nest", "species", "proportional", (3706.16438356, 24.973015420)),
        ("y ~ species + colony + sex", "sex", "equal", (3840.81626268, 25.377987463)),
        ("y ~ species + colony + sex", "sex", "proportional", (3870.21089205, 24.720606546)),
    ],
)
def test_nested_means_agree_with_emmeans(nests, formula, term, weights, expected):
    found = bh.means(bh.lm(formula, nests), term, weights=weights)
    assert_allclose(found.table.select("estimate", "std_error").row(0), expected, rtol=1e-8)
    assert "is nested in" in found.title


@pytest.mark.parametrize(
    "formula", ["y ~ species + nest", "y ~ 0 + nest + species", "y ~ species / nest"]
)
def test_an_outer_mean_averages_its_own_inner_means(nests, formula):
    inner = nests.group_by("species", "nest").agg(pl.mean("y"))
    expected = inner.group_by("species").agg(pl.mean("y")).sort("species")["y"].to_numpy()
    fit = bh.lm(formula, nests)
    assert_allclose(estimates(bh.means(fit, "species")), expected)
    assert_allclose(estimates(bh.contrasts(fit, "species"))[0], expected[0] - expected[1])
    assert_allclose(estimates(bh.means(fit, "nest")), inner.sort("nest")["y"])


def test_an_outer_level_may_be_given(nests):
    fit = bh.lm("y ~ species + sex + nest", nests)
    given = bh.means(fit, "species", at={"sex": "male"})
    assert_allclose(estimates(given), estimates(bh.means(fit, "species", by="sex"))[3:])
    assert given.table["estimate"].is_finite().all()


def test_outer_levels_that_never_meet_have_no_mean(nests):
    fit = bh.lm("y ~ 0 + species + island + nest", nests)
    found = bh.means(fit, "species", by="island").table.filter(pl.col("estimate").is_finite())
    assert set(found.select("term", "island").rows()) == set(nests["species", "island"].rows())
