import json

import pytest

import betahat as bh

DATA, MODEL = "example:marketing", "sales ~ TV * radio + newspaper"


def test_cv_in_each_way(command, marketing):
    def result(*options):
        status, out, _ = command("cv", DATA, MODEL, *options, "--json")
        assert status == 0
        return json.loads(out)

    fit = bh.lm(MODEL, marketing)
    assert result("--folds", "loo")["mse"] == pytest.approx(bh.cv(fit, folds="loo").mse)
    assert result("--train", 0.5)["mse"] == pytest.approx(bh.holdout(fit, train=0.5).mse)
    assert result("--test", DATA)["r2"] == pytest.approx(fit.r2)
    assert result("sales ~ TV")["order"] == [0, 1]


def test_the_column_of_folds_is_no_part_of_the_dot(command):
    status, out, _ = command("cv", "example:penguins", "body_mass_g ~ .", "--folds", "year")
    assert status == 0
    assert "+ year" not in out


def test_select_prints_and_saves_the_chosen_fit(command):
    status, out, _ = command("select", DATA, MODEL, "--save", "best.json", "--validate")
    assert status == 0
    assert "Chosen: sales ~ TV + radio + TV:radio" in out
    assert "Cross-validation of the search" in out
    assert any("overstate" in note for note in bh.load("best.json").notes)
    _, out, _ = command("select", DATA, MODEL, "--method", "forward", "--json")
    assert json.loads(out)["table"][1]["action"] == "add"


@pytest.mark.parametrize(
    "arguments",
    [("cv", "--folds", 999), ("cv", "--train", 0.5, "--folds", 3), ("select", "--path")],
)
def test_a_mistake_is_one_message(command, arguments):
    status, out, error = command(arguments[0], DATA, MODEL, *arguments[1:])
    assert (status, out, error.count("\n")) == (2, "", 1)
