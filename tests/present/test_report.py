import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import docx
import numpy as np
import openpyxl
import PIL.Image
import polars as pl
import pytest

import betahat as bh
from betahat.present.embedding import Image, embedded, small_png
from betahat.present.page import contents

FORMULA = "sales ~ sqrt(TV) * radio + newspaper + region"
BUDGET = {"over": ["TV", "radio"], "total": 100}
SCRIPT, LONG = "<script>alert(1)</script>", "a_very_long_name_" * 6


class Page(HTMLParser):
    """A report's tags, and the text of each of its sections."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self._section = set(), {"head": ""}, "head"
        with open(path, encoding="utf-8") as file:
            self.feed(file.read())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "section":
            self._section = dict(attributes)["id"]
            self.text[self._section] = ""

    def handle_data(self, data):
        self.text[self._section] += data.replace("\xa0", " ")


@pytest.fixture
def undrawn(monkeypatch):
    """Make each figure but skip its pixels, which take most of a report's time."""
    monkeypatch.setattr(contents, "embedded", lambda figure: Image([], 1, ""))


@pytest.fixture(scope="module")
def fit(marketing):
    return bh.lm(FORMULA, marketing)


@pytest.fixture(scope="module")
def full(fit, tmp_path_factory):
    changes = [{"TV": 20}, bh.what_if(fit, times={"TV": 1.1}, by="region")]
    path = tmp_path_factory.mktemp("report") / "full.html"
    return bh.report(fit, path, what_if=changes, optimum=BUDGET)


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    rng = np.random.default_rng(0)
    levels = [SCRIPT, "$x_1$", "[red]", "{{ 7 * 7 }}", '"><b>', LONG]
    x = rng.normal(size=90)
    data = {"[red]": x + rng.normal(size=90), "$x_1$": x, SCRIPT: levels * 15}
    fit = bh.lm(f"`[red]` ~ `$x_1$` + `{SCRIPT}`", data)
    path = tmp_path_factory.mktemp("report") / "awkward.html"
    change = bh.what_if(fit, {"$x_1$": 1}, by=SCRIPT)
    return bh.report(fit, path, subtitle=SCRIPT, what_if=change, optimum={"over": "$x_1$"}), levels


def test_the_first_screen_answers_the_questions(full, fit):
    page = Page(full)
    order = ["findings", "details", "what-if", "optimum", "checks", "tables", "method"]
    assert list(page.text)[1:] == full.table["anchor"].to_list() == order
    first = page.text["findings"]
    assert "TV, radio and region are each clearly associated with sales." in first
    assert "no clear association for newspaper" in first
    assert first.count("where radio is") == first.count("Read with care") == 1
    assert len(first.split()) < 260 and "p <" not in first
    assert fit.formula in page.text["method"]
    assert full.notes == ()


def test_the_answers_are_those_of_the_functions(full, fit):
    text = Page(full).text
    change = bh.what_if(fit, {"TV": 20}).table.row(0, named=True)
    numbers = "+{estimate:.3f} (95% interval {conf_low:.3f} to {conf_high:.3f})".format(**change)
    assert numbers in text["findings"]
    assert "West" in text["what-if"]
    best = bh.optimize(fit, **BUDGET)
    assert f"put TV at {best.allocation['TV']:.1f} and" in text["findings"]
    assert f"That gives {best.value:.2f}" in text["findings"]


def test_the_comparisons_are_those_of_explain(fit, tmp_path):
    rows = openpyxl.load_workbook(bh.report(fit, tmp_path / "r.xlsx").path)["Each predictor"].values
    shown = [row[1:4] for row in rows if isinstance(row[1], float)]
    expected = bh.explain(fit).table["estimate", "conf_low", "conf_high"]
    np.testing.assert_allclose(shown, expected.to_numpy())


def test_word_has_the_tables_and_pictures_of_the_page(fit, tmp_path):
    report = bh.report(fit, tmp_path / "r.docx", what_if={"TV": 20})
    file = docx.Document(str(report.path))
    assert len(file.tables) == report.html.count("<table") > 0
    assert len(file.inline_shapes) == report.html.count("<img") > 0
    assert any("no clear association for newspaper" in each.text for each in file.paragraphs)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_latex_compiles(fit, tmp_path):
    bh.report(fit, tmp_path / "r.tex", labels={"TV": r"50% of \TV_$"}, optimum=BUDGET)
    subprocess.run(["pdflatex", "-halt-on-error", "r.tex"], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda data: bh.lm("sales ~ TV + radio + I(2 * radio)", data, weights="newspaper + 1"),
        lambda data: bh.lm("log(sales) ~ TV * radio | region", data),
        lambda data: bh.glm("I(sales > 14) ~ TV + radio * region", data, family="binomial"),
        lambda data: bh.lmm("sales ~ TV + radio + (1 | region)", data),
        lambda data: bh.iv("sales ~ TV + radio", data, endogenous="radio", instruments="newspaper"),
        lambda data: bh.rq("sales ~ TV + radio", data),
        lambda data: bh.rlm("sales ~ TV + radio", data),
    ],
)
def test_no_kind_of_fit_shows_code(make, marketing, tmp_path):
    fit = make(marketing)
    fit.save(tmp_path / "fit.json")
    for each, asked in ((fit, {"what_if": {"TV": 20}}), (bh.load(tmp_path / "fit.json"), {})):
        text = bh.report(each, tmp_path / "r.md", **asked).path.read_text("utf-8")
        assert re.search(r"TV.* clearly associated", text)
        assert not re.search(r"""\w=["\w]|\bfit\.\w|\(fit\b|--[a-z]|1e-16|betahat""", text)


def test_a_logged_response_changes_by_a_percentage(marketing, tmp_path):
    fit = bh.lm("log(sales) ~ TV", marketing)
    text = bh.report(fit, tmp_path / "r.md", what_if={"TV": 20}).path.read_text("utf-8")
    assert f"typical sales is +{100 * np.expm1(20 * fit.coef['TV']):.2f}%" in text


def test_an_interaction_alone_counts_as_an_association(tmp_path):
    a, b, c = np.random.default_rng(0).choice([-1.0, 1.0], size=(3, 200))
    y = a * b * c + np.random.default_rng(1).normal(size=200) / 2
    fit = bh.lm("y ~ a * b * c", {"y": y, "a": a, "b": b, "c": c})
    assert all(each.p_value < 1e-9 for each in bh.explain(fit).conclusions)


def test_the_coefficient_table_has_the_fits_numbers(full, fit):
    for row in fit.table.iter_rows(named=True):
        pattern = (
            rf'<th scope="row">{re.escape(row["term"])}</th><td>(\S+)</td><td>(\S+) to ([^<]+)'
        )
        shown = [float(n.replace("−", "-")) for n in re.search(pattern, full.html).groups()]
        expected = [row["estimate"], row["conf_low"], row["conf_high"]]
        assert shown == pytest.approx(expected, abs=row["std_error"] / 10)


def test_it_is_a_result_and_a_path(full):
    assert os.fspath(full) == json.loads(json.dumps(full.to_dict()))["path"]
    assert full.path.read_text("utf-8") == full.html
    assert "findings" in str(full)


def test_names_stay_text(awkward):
    report, levels = awkward
    page = Page(report)
    assert "script" not in page.tags
    assert report.notes == ()
    for level in levels:
        assert level in page.text["tables"] + page.text["method"]  # one is the reference
        assert level in page.text["what-if"]


def test_a_figure_is_cut_into_its_panels(fit):
    image = embedded(bh.plot(fit, "effects", terms=["TV", "radio", "region"]))
    words = [panel.words for panel in image.panels]
    assert words == ["sales against TV", "sales against radio", "sales against region"]
    assert image.columns == 3
    assert "95% confidence intervals" in image.caption


@pytest.mark.usefixtures("undrawn")
class TestContents:
    def test_focus_narrows_the_findings_and_not_the_tables(self, fit, tmp_path):
        report = bh.report(fit, tmp_path / "r.html", focus="newspaper")
        assert report.title == "How does sales vary with newspaper?"
        assert "newspaper" in (findings := Page(report).text["findings"]) and "TV" not in findings
        assert "region[West]" in Page(report).text["tables"]

    def test_a_failed_check_is_raised_beside_the_findings(self, marketing, tmp_path):
        text = Page(bh.report(bh.lm("sales ~ TV + radio", marketing), tmp_path / "r.html")).text
        assert "Read with care" in text["findings"]
        assert "misses a curve" in text["findings"]
        assert "Add the missing curve" in text["checks"]

    def test_a_loaded_fit_says_what_it_lacks(self, fit, tmp_path):
        fit.save(tmp_path / "fit.json")
        report = bh.report(bh.load(tmp_path / "fit.json"), tmp_path / "r.html", optimum=BUDGET)
        text = Page(report).text
        assert "leaves unexplained" in text["left-out"]
        assert "only its estimates" in report.notes[0]
        assert "What the model predicts" in text["details"]

    def test_gls_states_its_structure(self, marketing, tmp_path):
        fit = bh.gls("sales ~ TV * radio", marketing, correlation="ar1")
        text = Page(bh.report(fit, tmp_path / "r.html")).text
        assert "AR(1)" in text["method"]
        assert "Variation explained" not in text["head"]

    def test_robust_errors_are_named_beside_each_answer(self, fit, tmp_path):
        text = Page(bh.report(fit.update(cov="HC3"), tmp_path / "r.html", what_if={"TV": 20})).text
        for section in ("details", "what-if", "tables", "method"):
            assert "HC3" in text[section]
            assert "\\n" not in text[section]

    def test_iv_is_checked_on_its_instruments(self, marketing, tmp_path):
        fit = bh.iv("sales ~ TV + radio", marketing, endogenous="radio", instruments="newspaper")
        text = Page(report := bh.report(fit, tmp_path / "r.html")).text
        assert f"F {fit.diagnostics['weak_instruments'].statistic:.1f}" in text["checks"]
        assert "needs a least-squares fit" in report.notes[0]

    def test_streamed_rows_give_the_same_tables(self, full, marketing, streamed, tmp_path):
        folder = streamed(marketing)
        report = bh.report(bh.lm(FORMULA, folder), tmp_path / "r.html")
        assert Page(report).text["tables"] == Page(full).text["tables"]
        assert "part-0.parquet" in report.html
        assert str(folder) not in report.html

    @pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
    @pytest.mark.parametrize(
        ("formula", "rows", "phrase"),
        [
            ("sales ~ 1", 200, "The average sales is"),
            ("sales ~ TV + I(2 * TV)", 200, "has no estimate"),
            ("I(2 * TV) ~ TV", 200, "The fit is perfect"),
            ("sales ~ TV", 2, "nothing is left"),
        ],
    )
    def test_degenerate_fits(self, marketing, tmp_path, formula, rows, phrase):
        report = bh.report(bh.lm(formula, marketing.head(rows)), tmp_path / "r.html")
        assert phrase in Page(report).text["findings"]

    def test_a_fit_from_a_printout(self, tmp_path):
        coef, errors = {"Intercept": 1, "a": 2, "b": 3}, {"Intercept": 1, "a": 1, "b": 1}
        fit = bh.from_summary(coef=coef, std_error=errors, n=30)
        assert "left-out" in Page(bh.report(fit, tmp_path / "r.html")).text

    def test_many_predictors_and_levels_are_cut_short(self, tmp_path):
        x = np.random.default_rng(1).normal(size=(40, 600))
        data = pl.DataFrame({f"x{j}": column for j, column in enumerate(x[1:])})
        data = data.with_columns(y=x[0] + x[-1], g=np.arange(600) % 50)
        report = bh.report(bh.lm("y ~ . - g + factor(g)", data), tmp_path / "r.html")
        assert Page(report).text["findings"].split()[1].rstrip(",") == "x38"
        assert "30 of the 40 predictors" in report.notes[0]
        assert "20 of the 49 coefficients" in Page(report).text["tables"]

    def test_a_failure_leaves_the_old_page(self, fit, tmp_path):
        (path := tmp_path / "r.html").write_text("old")
        for options, message in [
            ({"focus": "price"}, "`price`"),
            ({"what_if": {"price": 1}}, "`price`"),
            ({"what_if": "TV + 20"}, "a result of `what_if`"),
            ({"optimum": {"total": 100}}, "needs `over`"),
        ]:
            with pytest.raises(bh.BetahatError, match=message):
                bh.report(fit, path, **options)
        assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]

    def test_it_never_replaces_the_data(self, marketing, tmp_path):
        marketing.write_csv(data := tmp_path / "data.csv")
        with pytest.raises(bh.BetahatError, match="also an input"):
            bh.report(bh.lm("sales ~ TV", data), data)
        with pytest.raises(bh.BetahatError, match=r"with \.html"):
            bh.report(bh.lm("sales ~ TV", marketing), data)
        assert pl.read_csv(data).equals(marketing)

    def test_the_command(self, command):
        asked = ["--add", "TV=20", "--over", "TV", "radio", "--total", "100", "--title", "Budget"]
        status, printed, _ = command("report", "example:marketing", "sales ~ TV * radio", *asked)
        assert (status, printed.split(":")[0]) == (0, "Wrote report.html")
        assert {"what-if", "optimum"} <= set(Page("report.html").text)
        command("fit", "example:marketing", "sales ~ TV", "--save", "fit.json")
        status, printed, _ = command("report", "fit.json", "-o", "saved.html", "--json")
        assert json.loads(printed)["path"] == "saved.html"
        for mistake, message in [
            (["example:marketing"], "Give a formula"),
            (["fit.json", "--total", "100"], "--over"),
            (["fit.json", "--cov", "HC3"], "keeps the options"),
            (["fit.json", "-o", "fit.json"], "also an input"),
        ]:
            status, _, errors = command("report", *mistake)
            assert (status, message in errors) == (2, True)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
    with playwright.sync_playwright() as driver:
        executable = shutil.which("chromium") or driver.chromium.executable_path
        if not os.path.exists(executable):
            pytest.skip("no browser: put `chromium` on the PATH, or `playwright install chromium`")
        yield driver.chromium.launch(executable_path=executable)


MEASURE = """() => ({
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  scrolling: [...document.querySelectorAll(".scroll")]
    .filter(box => box.scrollWidth > box.clientWidth).length,
  images: [...document.images].map(image => image.naturalWidth && image.clientWidth),
  smallest: Math.min(...[...document.querySelectorAll("p, td, th, li, dt")]
    .map(element => parseFloat(getComputedStyle(element).fontSize))),
  lost: [...document.links].filter(link => !document.querySelector(link.hash)).length,
})"""
PHONE, PAPER, DESKTOP = 360, 672, 1280  # the paper is A4 within its margins


@pytest.mark.parametrize("which", ["full", "awkward"])
def test_in_a_browser(browser, request, which):
    report = request.getfixturevalue(which)
    address = (report if which == "full" else report[0]).path.as_uri()
    page, complaints, requests = browser.new_page(), [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(complaint))
    page.on("request", lambda sent: requests.append(sent.url))
    page.goto(address)
    for width in (PHONE, DESKTOP, PAPER):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media="print" if width == PAPER else "screen")
        found = page.evaluate(MEASURE)
        assert found["overflow"] == found["lost"] == 0
        assert min(found["images"]) >= 200
        assert found["smallest"] >= (10 if width == PAPER else 12)
        assert width == PHONE or not found["scrolling"]
    assert not page.is_visible("nav")
    assert 3 <= len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 10
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [address]


def test_an_image_of_few_colours_is_packed_without_loss():
    rng = np.random.default_rng(0)
    colours = rng.integers(256, size=(50, 3), dtype=np.uint8)
    pixels = colours[rng.integers(50, size=(20, 10)).repeat(3, axis=1)]
    packed = PIL.Image.open(io.BytesIO(small_png(PIL.Image.fromarray(pixels))))
    np.testing.assert_array_equal(packed.convert("RGB"), pixels)


def test_a_difference_in_differences_leads_with_its_own_caveat(tmp_path):
    unit, time = np.divmod(np.arange(240), 6)
    data = {"unit": unit, "time": time, "treated": unit % 2, "post": (time > 2) * 1}
    data["y"] = data["treated"] * data["post"] + np.random.default_rng(0).normal(size=240)
    with pytest.warns(bh.BetahatWarning):
        fit = bh.lm("y ~ treated * post | unit + time", data, cluster="unit")
    text = bh.report(fit, tmp_path / "r.md").path.read_text("utf-8")
    assert "## Findings\n\nBy the difference in differences" in text
    assert "Read with care: A difference in differences is the effect" in text


def test_a_borderline_predictor_is_not_called_clear(tmp_path):
    coef, errors = {"Intercept": 1, "a": 9, "b": 2.2}, {"Intercept": 1, "a": 1, "b": 1}
    fit = bh.from_summary(coef=coef, std_error=errors, n=100)
    text = bh.report(fit, tmp_path / "r.md").path.read_text("utf-8")
    assert re.search(r"a is clearly associated with .*The evidence for b is weaker", text)


@pytest.mark.usefixtures("undrawn")
def test_an_event_study_is_drawn_as_one(tmp_path):
    formula = "log(trips) ~ treated:C(year, ref=2019) | town + year"
    fit = bh.lm(formula, bh.example("buses"), cluster="town")
    text = bh.report(fit, tmp_path / "r.html").path.read_text("utf-8")
    assert "The gap between the groups" in text and "What the model predicts" not in text


def test_a_what_if_names_the_quantile_of_the_response_under_a_falling_transform(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.random(200)
    fit = bh.rq("I(1/y) ~ x", {"x": x, "y": 1 / (2 + x + rng.random(200))}, quantile=0.8)
    path = tmp_path / "report.md"
    bh.report(fit, path, what_if=bh.what_if(fit, {"x": 0.1}, scale="response"))
    assert "change in the 20th percentile of y" in path.read_text()
