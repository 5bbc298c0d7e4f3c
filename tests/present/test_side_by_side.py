import json
import pickle
import re
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from markdown_it import MarkdownIt

import betahat as bh

AWKWARD = ["<script>", "$x_1$", "[red]", "a|b", "50% & #1", r"\input{x}", "*b*", "a--b", "~^"]


@pytest.fixture(scope="module")
def fits(marketing):
    return (
        bh.lm("sales ~ TV + radio + newspaper", marketing),
        bh.lm("sales ~ TV * radio + region", marketing, cov="HC3"),
    )


@pytest.fixture(scope="module")
def awkward():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=90), "g": ["!", *AWKWARD] * 9, "$x_1$": rng.normal(size=90)}
    fit = bh.lm("y ~ g + `$x_1$`", data)
    return bh.side_by_side(*[fit] * len(AWKWARD), names=AWKWARD, labels={"Intercept": "[red]"})


def html_rows(fragment):
    root = ElementTree.fromstring(f"<root>{fragment}</root>")
    return [["".join(cell.itertext()) for cell in row] for row in root.iter("tr")]


def cells(result):
    """Each labelled row, joined to the row beneath it if that has no label."""
    found, label = {}, ""
    for first, *rest in html_rows(result.to_html()):
        label = first or label
        found.setdefault(label, []).append(rest)
    return found


def test_the_numbers_are_each_fits_own(fits):
    result = bh.side_by_side(*fits, names=["plain", "robust"])
    for name, fit in zip(result.names, fits, strict=True):
        own = result.table.filter(model=name).drop("model")
        assert own.sort("term").equals(fit.table.sort("term"))
    assert result.statistics["r2"].to_list() == [fit.r2 for fit in fits]
    estimates, errors = cells(result)["TV"]
    for fit, estimate, error in zip(fits, estimates, errors, strict=True):
        row = fit.table.filter(term="TV").row(0, named=True)
        assert float(estimate) == pytest.approx(row["estimate"], abs=5e-5)
        assert float(error.strip("()")) == pytest.approx(row["std_error"], abs=5e-5)
    assert cells(result)["newspaper"][0][1] == ""
    assert cells(result)["Standard errors"] == [["classical", "HC3"]]


def test_what_is_shown_beneath(fits):
    # R: confint(lm(sales ~ TV + radio + newspaper, d))["TV", ] is 0.04061, 0.04586.
    assert cells(bh.side_by_side(fits[0], show="ci"))["TV"] == [["0.0432"], ["[0.0406, 0.0459]"]]
    assert cells(bh.side_by_side(fits[0], show="t"))["TV"][1] == ["(32.46)"]
    assert cells(bh.side_by_side(fits[0], show="p"))["TV"][1] == ["(<1e−16)"]
    assert cells(bh.side_by_side(fits[0], show="none"))["TV"] == [["0.0432"]]
    narrow = bh.side_by_side(fits[0], show="ci", level=0.5)
    assert (narrow.table["conf_low"] > fits[0].table["conf_low"]).all()
    assert "50% confidence" in str(narrow)


def test_stars_come_only_on_request(fits):
    assert "*" not in str(bh.side_by_side(*fits))
    starred = cells(bh.side_by_side(*fits, stars=True))
    assert starred["TV"][0][0].endswith("2***")
    assert "*" not in starred["newspaper"][0][0]


def test_terms_choose_and_order_and_the_rest_are_marked(fits):
    found = cells(bh.side_by_side(*fits, terms=["region", "TV"]))
    assert list(found)[2:5] == ["region[North]", "region[West]", "TV"]
    assert found["newspaper"] == [["yes", "no"]]
    assert "region (the rest)" in cells(bh.side_by_side(*fits, terms="region[West]"))


def test_a_variables_label_reaches_its_levels_and_interactions(fits):
    labels = {"TV": "Television", "region": "Region", "region[West]": "West", "sales": "Units"}
    found = cells(bh.side_by_side(*fits, labels=labels))
    assert {"Television", "Television × radio", "Region [North]", "West"} <= set(found)
    assert found["Response"] == [["Units", "Units"]]


def test_an_interaction_has_one_row_in_either_order(marketing):
    data = marketing.with_columns(pl.col("region") + ":TV")
    pair = bh.lm("sales ~ TV * region", data), bh.lm("sales ~ region * TV", data)
    first, second = cells(bh.side_by_side(*pair))["TV:region[West:TV]"][0]
    assert first == second != ""


def test_small_and_large_units_keep_their_digits(marketing):
    fit = bh.lm("sales ~ I(TV * 1e12) + I(radio / 1e12)", marketing)
    found = cells(bh.side_by_side(fit))
    for term, value in fit.coef.items():
        assert float(found[term][0][0].replace("−", "-")) == pytest.approx(value, rel=5e-3, abs=0)


def test_every_kind_of_fit(marketing, tmp_path):
    bh.lm("sales ~ TV + radio", marketing).save(tmp_path / "fit.json")
    with pytest.warns(bh.BetahatWarning):
        aliased = bh.lm("sales ~ TV + I(2 * TV)", marketing, weights="radio + 1", subset="TV > 50")
    result = bh.side_by_side(
        bh.load(tmp_path / "fit.json"),
        bh.gls("sales ~ TV + radio", marketing, variance="region"),
        bh.iv("sales ~ TV + radio", marketing, endogenous=["radio"], instruments=["newspaper"]),
        bh.from_summary(coef={"Intercept": 1, "TV": 2}, std_error={"Intercept": 1, "TV": 1}, n=30),
        aliased,
        statistics=["n", "r2", "aic"],
    )
    found = cells(result)
    assert found["Method"] == [["OLS", "GLS", "2SLS", "from a summary", "WLS"]]
    assert found["AIC"][0][2:4] == ["", ""]
    assert found[aliased.aliased[0]][0][-1] == "aliased"
    for phrase in ("different rows", "do not compare", "errors' structure", "has no estimate"):
        assert phrase in " ".join(result.notes)


def test_text_stays_text_in_html_and_markdown(awkward):
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for fragment in (awkward.to_html(), rendered.render(awkward.to_markdown())):
        rows = html_rows(fragment)
        assert rows[0][1:] == AWKWARD
        assert {f"g[{level}]" for level in AWKWARD} <= {row[0] for row in rows}
        assert "<script" not in fragment
    assert not re.search(r"(?<!\\)\$", awkward.to_markdown())


def test_text_stays_text_in_latex(awkward):
    lines = awkward.to_latex().splitlines()
    assert lines[2].split(" & ")[1:] == [
        r"\textless{}script\textgreater{}",
        r"\$x\_1\$",
        "{[}red{]}",
        r"a\textbar{}b",
        r"50\% \& \#1",
        r"\textbackslash{}input\{x\}",
        "{*}b{*}",
        "a-{}-b",
        r"\textasciitilde{}\textasciicircum{} \\",
    ]
    assert {line.count(" & ") for line in lines if line.endswith(r"\\")} == {len(AWKWARD)}
    assert awkward.to_latex().isascii()


def test_text_stays_text_in_a_terminal(awkward, fits):
    assert all(name in str(awkward) for name in AWKWARD)
    assert "\x1b" not in str(bh.side_by_side(fits[0], names=["\x1b[31m"]))


def test_decimal_points_line_up(fits):
    lines = str(bh.side_by_side(fits[0], stars=True)).splitlines()[3:11]
    assert len({line.index(".") for line in lines}) == 1


def test_it_is_a_result(fits):
    result = bh.side_by_side(*fits)
    assert json.loads(json.dumps(result.to_dict()))["names"] == ["(1)", "(2)"]
    assert pickle.loads(pickle.dumps(result)).to_latex() == result.to_latex()


def test_saving_goes_by_the_suffix_and_spares_the_data(marketing, tmp_path):
    marketing.write_csv(data := tmp_path / "data.txt")
    result = bh.side_by_side(bh.lm("sales ~ TV", data))
    result.save(tmp_path / "table.tex")
    assert (tmp_path / "table.tex").read_text() == result.to_latex() + "\n"
    with pytest.raises(bh.BetahatError, match="also an input"):
        result.save(data)
    with pytest.raises(bh.BetahatError, match=r"\.tex"):
        result.save(tmp_path / "table.pptx")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": ["one"]}, "one name to each fit"),
        ({"terms": ["tv"]}, "Did you mean `TV`"),
        ({"labels": {"radoi": "Radio"}}, "Did you mean `radio`"),
        ({"labels": ["Radio"]}, "maps names to labels"),
        ({"show": "sd"}, "`show` must be"),
        ({"statistics": ["f"]}, "`statistics` must be"),
        ({"level": 95}, "between 0 and 1"),
    ],
)
def test_mistakes(fits, options, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.side_by_side(*fits, **options)


def test_it_needs_fits():
    for arguments in ((), ("sales ~ TV",)):
        with pytest.raises(bh.BetahatError, match="fit"):
            bh.side_by_side(*arguments)


def test_the_command(command, fits, tmp_path):
    models = ["example:marketing", "sales ~ TV", "sales ~ ns(TV, df=2)"]
    status, printed, _ = command("table", *models, "--labels", "ns(TV, df=2)=Curve", "--stars")
    assert (status, "Curve [1]" in printed, "***" in printed) == (0, True, True)
    assert command("table", *models, "--format", "markdown")[1].startswith("|")
    assert json.loads(command("table", *models, "--json")[1])["names"] == ["(1)", "(2)"]
    assert command("table", *models, "--plot", "table.svg")[0] == 0
    drawn = (tmp_path / "table.svg").read_text()
    assert all(text in drawn for text in ("ns(TV, df=2)[1]", "(1)", "(2)"))
    for fit, name in zip(fits, ("a.json", "b.json"), strict=True):
        fit.save(name)
    assert command("table", "a.json", "b.json", "-o", "table.tex")[0] == 0
    assert (tmp_path / "table.tex").read_text() == bh.side_by_side(*fits).to_latex() + "\n"
    assert "also an input" in command("table", "a.json", "-o", "a.json", "--format", "text")[2]


def test_the_medical_layout_has_ratios_and_one_predictor_fits(penguins):
    def logistic(terms):
        return bh.glm(f"sex ~ {terms}", penguins.drop_nulls(), family="binomial")

    fit = logistic("bill_depth_mm + species")
    table = bh.side_by_side(fit, names="Adjusted", layout="medical", unadjusted=True)
    alone = pl.concat([logistic(name).table[1:] for name in ("bill_depth_mm", "species")])
    crude = table.table.filter(model="Unadjusted")
    np.testing.assert_allclose(crude["estimate"], alone["estimate"].exp())
    ends = np.exp(alone["estimate", "conf_low", "conf_high"].row(0))
    assert "{:.2f} ({:.2f} to {:.2f})".format(*ends) in table.to_text()
    assert "Odds ratio (95% CI)" in table.to_text() and "Intercept" not in table.to_text()


def test_footnotes_speak_only_of_rows_that_are_shown(marketing):
    with pytest.warns(bh.BetahatWarning):
        fit = bh.lm("sales ~ TV + radio + I(2 * radio) + region", marketing)
    assert {"aliased", "reference_levels"} == {note.code for note in bh.side_by_side(fit).notes}
    assert not bh.side_by_side(fit, terms="TV").notes


def test_contrasts_say_which_way_they_run(penguins):
    found = bh.contrasts(bh.lm("body_mass_g ~ sex", penguins.drop_nulls()), "sex")
    gap = -found.table["estimate"][0]
    assert f"is {gap:.0f} lower for female than for male" in " ".join(str(found).split())


def test_a_footnote_names_reml_only_if_a_fit_uses_it():
    fits = [bh.lm(f"{y} ~ TV", bh.example("marketing")) for y in ("sales", "radio")]
    shown = bh.side_by_side(*fits, statistics="aic").to_text()
    assert "do not compare across different rows or responses" in shown and "REML" not in shown


def test_a_mixed_models_r2_is_said_to_be_marginal(marketing):
    fits = bh.lm("sales ~ TV", marketing), bh.lmm("sales ~ TV + (1 | region)", marketing)
    assert "(2) – R² is that of the fixed terms alone" in bh.side_by_side(*fits).to_text()
