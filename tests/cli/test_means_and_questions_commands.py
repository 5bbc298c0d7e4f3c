import json

import polars as pl
import pytest

import betahat as bh

FORMULA = "sales ~ TV * region + radio"


@pytest.mark.parametrize(
    ("arguments", "call"),
    [
        (
            "means region --average proportional --at TV=50,100 --level 0.9",
            lambda f: bh.means(f, "region", at={"TV": [50, 100]}, level=0.9),
        ),
        ("means region --contrasts", lambda f: bh.contrasts(f, "region")),
        (
            "means region --versus West --adjust holm --slope TV",
            lambda f: bh.contrasts(f, "region", versus="West", adjust="holm", slope="TV"),
        ),
        ("means region --slope TV", lambda f: bh.slopes(f, "TV", by="region")),
        (
            "what-if --add TV=20 radio=-1 --by region",
            lambda f: bh.what_if(f, {"TV": 20, "radio": -1}, by="region"),
        ),
        (
            "what-if --start region=East --to region=West --times TV=2",
            lambda f: bh.what_if(
                f, start={"region": "East"}, to={"region": "West"}, times={"TV": 2}
            ),
        ),
        ("explain --focus TV radio", lambda f: bh.explain(f, focus=["TV", "radio"])),
    ],
)
def test_a_command_gives_what_its_function_does(command, marketing, arguments, call):
    name, *options = arguments.split()
    status, out, _ = command(name, "example:marketing", FORMULA, *options, "--json")
    assert status == 0
    assert json.loads(out)["table"] == call(bh.lm(FORMULA, marketing)).to_dict()["table"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("means", "Name the factor"), ("what-if", "--add"), ("what-if --add TV=1,2", "one value")],
)
def test_a_mistake_is_one_message(command, arguments, message):
    name, *options = arguments.split()
    status, out, error = command(name, "example:marketing", FORMULA, *options)
    assert (status, out) == (2, "")
    assert message in error


@pytest.mark.parametrize(
    ("line", "ask"),
    [
        ("means --slope x --at g=01", lambda fit: bh.slopes(fit, "x", at={"g": "01"})),
        (
            "what-if --start g=01 --to g=1",
            lambda fit: bh.what_if(fit, start={"g": "01"}, to={"g": "1"}),
        ),
        ("optimize --over x --at g=1", lambda fit: bh.optimize(fit, over=["x"], at={"g": "1"})),
    ],
)
def test_labels_that_look_like_numbers_keep_their_spelling(line, ask, command):
    data = pl.DataFrame({"y": [1, 9, 2, 7, 4, 6], "x": [1, 1, 2, 2, 3, 3], "g": ["01", "1"] * 3})
    data.write_parquet("data.parquet")
    name, *options = line.split()
    _, printed, _ = command(name, "data.parquet", "y ~ x * g", *options, "--json")
    assert json.loads(printed)["table"] == ask(bh.lm("y ~ x * g", data)).to_dict()["table"]


def test_a_report_on_a_saved_fit_takes_at(command, marketing, tmp_path):
    fit = bh.lm("sales ~ TV * radio", marketing)
    fit.save("model.json")
    assert command("report", "model.json", "--add", "TV=100", "--at", "radio=10")[0] == 0
    change = 100 * (fit.coef["TV"] + 10 * fit.coef["TV:radio"])
    assert f"+{change:.2f}" in (tmp_path / "report.html").read_text("utf-8")
    assert "--at goes with" in command("report", "model.json", "--at", "radio=10")[2]


def test_a_report_refuses_a_penalty_path_before_its_questions(command, marketing):
    bh.ridge("sales ~ TV + radio", marketing, folds=None).save("path.json")
    status, _, errors = command("report", "path.json", "--add", "TV=1")
    assert (status, "penalised fit" in errors) == (2, True)


@pytest.mark.parametrize("label", ["TV (1 = $1,000)", "TV >= 0"])
def test_a_label_may_hold_an_equals_sign(command, label):
    status, out, _ = command(
        "explain", "example:marketing", "sales ~ TV", "--labels", f"TV={label}"
    )
    assert status == 0 and f"`{label}` is associated" in out
