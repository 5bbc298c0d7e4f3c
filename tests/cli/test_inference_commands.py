import json
from pathlib import Path

import pytest
from pytest import approx

import betahat as bh

ADS, MODEL = "example:marketing", "sales ~ TV + radio"
PRINTOUTS = Path(__file__).parents[1] / "inference" / "printouts"


@pytest.fixture
def result(command):
    def run(*arguments):
        status, out, errors = command(*arguments, "--json")
        assert status == 0, errors
        return json.loads(out)

    return run


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        (["anova", "--type", "1"], lambda f: bh.anova(f, 1)),
        (
            ["test", "TV = radio", "TV = 0.05"],
            lambda f: bh.hypothesis(f, "TV = radio", "TV = 0.05"),
        ),
        (
            ["test", "TV", "--alternative", "less"],
            lambda f: bh.hypothesis(f, "TV", alternative="less"),
        ),
        (["test", "--estimate", "-radio / TV"], lambda f: bh.estimate(f, "-radio / TV")),
        (["test", "--intervals", "holm"], lambda f: bh.intervals(f, adjust="holm")),
        (
            ["test", "--region", "--terms", "TV", "radio"],
            lambda f: bh.confidence_region(f, ["TV", "radio"]),
        ),
        (["compare", ". ~ . + region"], lambda f: bh.compare(f, f.update(". ~ . + region"))),
    ],
)
def test_commands_print_what_the_functions_give(result, arguments, call):
    expected = call(bh.lm(MODEL, bh.example("marketing"), cov="HC1")).to_dict()
    assert result(arguments[0], ADS, MODEL, *arguments[1:], "--cov", "HC1") == expected


def test_groups_from_data_or_printouts(result):
    exact = result("compare", "example:penguins", "body_mass_g ~ flipper_length_mm", "--by", "sex")
    files = PRINTOUTS / "r_female.txt", PRINTOUTS / "r_male.txt"
    pasted = result("compare", *files, "--means", "flipper_length_mm=197.364,204.506")
    assert pasted["statistic"] == approx(exact["statistic"], 2e-3)
    assert result("test", files[1], "flipper_length_mm = 46.859")["statistic"] == approx(0)


def test_a_saved_fit(result):
    result("fit", ADS, MODEL, "--save", "fit.json")
    assert result("test", "fit.json", "TV = radio") == result("test", ADS, MODEL, "TV = radio")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["test", ADS, MODEL], "Give one of"),
        (["test", ADS, "TV = 0"], "Give a formula"),
        (["test", ADS, MODEL, "--region"], "--terms"),
        (["compare", ADS, MODEL], "two formulas"),
        (["compare", ADS, MODEL, "--by", "region"], "two groups"),
        (["compare", "a.txt", "b.txt"], "a.txt"),
        (["compare", "a.txt", "b.txt", "--cov", "HC1"], "need data"),
    ],
)
def test_mistakes(command, arguments, message):
    status, out, errors = command(*arguments)
    assert (status, out) == (2, "")
    assert message in errors


@pytest.mark.parametrize(
    "model",
    [
        ["sex ~ bill_depth_mm", "--family", "binomial"],
        ["body_mass_g ~ bill_depth_mm | sex"],
    ],
)
def test_a_glm_or_absorbed_effects_are_compared_between_two_groups(command, model):
    options = ["--by", "species", "--subset", "species != 'Gentoo'", "--terms", "bill_depth_mm"]
    status, out, errors = command("compare", "example:penguins", *model, *options)
    assert status == 0 and out.startswith("species: Adelie against Chinstrap"), errors


def test_two_groups_may_share_no_cluster(command, tmp_path):
    rows = (f"{k * k % 11},{k % 7},{k // 4},{k % 2},{k // 20}" for k in range(40))
    (tmp_path / "rows.csv").write_text("\n".join(["y,x,site,within,between", *rows]))
    for model in (["y ~ x", "--cluster", "site"], ["y ~ x + (1 | site)"]):
        assert command("compare", "rows.csv", *model, "--by", "between")[0] == 0
        assert (
            "share levels of `site`" in command("compare", "rows.csv", *model, "--by", "within")[2]
        )
