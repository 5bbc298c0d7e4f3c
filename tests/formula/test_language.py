import contextlib
import random

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.data.opening import as_source
from betahat.formula.evaluate import evaluate
from betahat.formula.parser import parse
from betahat.formula.terms import expand

NAN = np.nan
FUNCTIONS = [
    "I",
    "log",
    "poly",
    "ns",
    "bs",
    "factor",
    "scale",
    "mean",
    "sd",
    "offset",
    "is.na",
    "c",
    "pmax",
    "ifelse",
]


# R: attr(terms(formula), "term.labels")
@pytest.mark.parametrize(
    ("right", "terms"),
    [
        ("a * b + c", "a + b + c + a:b"),
        ("(a + b + c)**2 - b:a", "a + b + c + a:c + b:c"),
        ("a / b / c", "a + a:b + a:b:c"),
        ("(a + b) / c", "a + b + a:b:c"),
        ("a + b %in% a", "a + a:b"),
        ("b:a + a", "a + b:a"),
        ("a:a - 1", "0 + a"),
        ("0 + a + 1", "a"),
        ("-1 + offset(z) + a", "0 + a + offset(z)"),
        ("`unit price` + shelf.width + I(a**2/ 3+1)", "`unit price` + shelf.width + I(a^2/3 + 1)"),
    ],
)
def test_terms_expand_as_in_r(right, terms):
    assert str(expand(f"y ~ {right}")) == f"y ~ {terms}"


@pytest.mark.parametrize(
    ("right", "names"),
    [
        ("g * x", ["Intercept", "g[b]", "g[C]", "x", "g[b]:x", "g[C]:x"]),
        ("x:g", ["Intercept", "x:g[a]", "x:g[b]", "x:g[C]"]),
        ("0 + g + factor(k)", ["g[a]", "g[b]", "g[C]", "factor(k)[10]"]),
        ("C(k, ref=10) + flag", ["Intercept", "C(k, ref=10)[2]", "flag"]),
        (
            "poly(x,2) + factor(flag)",
            ["Intercept", "poly(x, 2)[1]", "poly(x, 2)[2]", "factor(flag)[TRUE]"],
        ),
        ("sized", ["Intercept", "sized[large]"]),
    ],
)
def test_columns_are_named_and_ordered_as_in_r(right, names):
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=60), "x": rng.normal(size=60), "flag": rng.random(60) < 0.5}
    data |= {"g": rng.choice(["C", "a", "b"], 60), "k": rng.choice([10, 2], 60)}
    data["sized"] = pl.Series(["large", "small"] * 30, dtype=pl.Enum(["tiny", "small", "large"]))
    assert list(bh.lm(f"y ~ {right}", data).coef) == names


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("-k^2", [-4, -9, -16e18]),
        ("2^-1^2 * k %% 2", [0, 0.5, 0]),
        ("k * k", [4, 9, 16e18]),
        ("x > 1", [0, NAN, 1]),
        ("x > 1 & k == 2", [0, 0, 0]),
        ("x > 1 | k == 3", [0, 1, 1]),
        ("!is.na(x) & g != 'a'", [0, 0, NAN]),
        ("g %in% c('b', 'z')", [0, 1, 0]),
        ("day >= '2024-02-01'", [0, 1, 1]),
        ("ifelse(x > 1, 5, log(k, base=2))", [1, NAN, 5]),
        ("pmax(x - 2, 0)", [0, NAN, 1]),
    ],
)
def test_arithmetic_and_three_valued_logic(text, values):
    days = np.array(["2024-01-31", "2024-02-01", "2025-01-01"], "M8[D]")
    data = {"k": [2, 3, 4_000_000_000], "x": [1, None, 3], "g": ["a", "b", None], "day": days}
    block = as_source(data).select(list(data)).head(3)
    np.testing.assert_array_equal(evaluate(parse(text), block, {}), values)


@pytest.mark.parametrize(
    ("formula", "under", "message"),
    [
        ("sales ~ TV + raido", "raido", "Did you mean `radio`"),
        ("sales ~ . - markit", "markit", "Did you mean `market`"),
        ("sales ~ lgo(TV)", "lgo(TV)", "Did you mean `log`"),
        ("sales ~ (TV + radio", "(", "never closed"),
        ("sales ~ TV radio", "radio", "operator"),
        ("sales ~ TV + * radio", "*", "should come before"),
        ("sales ~ 2 * TV", "2", "inside I"),
        ("sales ~ TV$x", "$", "backticks"),
        ("sales ~ poly(TV, 2.5)", "2.5", "whole number"),
        ("sales ~ C(region, ref='South')", "'South'", "not a level"),
        ("sales ~ I(region > 3)", "3", "compares text"),
        ("sales ~ I(eval('1'))", "eval('1')", "no function"),
        ("sales ~ TV:offset(radio)", "offset(radio)", "interaction"),
    ],
)
def test_a_mistake_has_a_caret_under_it(formula, under, message, marketing):
    with pytest.raises(bh.FormulaError, match=message) as caught:
        bh.lm(formula, marketing)
    _, text, caret = str(caught.value).split("\n")
    assert text[caret.index("^") : len(caret)] == under


def test_awkward_names(marketing):
    names = {"TV": "I", "radio": "class", "newspaper": "a`ñ o", "region": "C", "sales": "net sales"}
    fit = bh.lm("`net sales` ~ I(I^2) + class + `a\\`ñ o` + C(C)", marketing.rename(names))
    plain = bh.lm("sales ~ I(TV^2) + radio + newspaper + region", marketing)
    assert list(fit.coef.values()) == list(plain.coef.values())


def test_a_name_is_found_in_another_letter_case_with_a_note(marketing):
    fit = bh.lm("Sales ~ . - MARKET - region", marketing)
    assert list(fit.coef) == ["Intercept", "TV", "radio", "newspaper"]
    assert fit.notes == ("Read `Sales` as `sales`.",)


@pytest.mark.parametrize(
    "right",
    [
        "(" * 10_000 + "x" + ")" * 10_000,
        "-" * 10_000 + "x",
        "I(x" + "^2" * 10_000 + ")",
        "(" + " + ".join(f"x{j}" for j in range(60)) + ")^30",
        " * ".join(f"x{j}" for j in range(40)),
    ],
    ids=["brackets", "signs", "powers", "power of terms", "product of terms"],
)
def test_limits(right):
    with pytest.raises(bh.FormulaError, match="the limit"):
        expand(f"y ~ {right}")


def test_a_long_sum_is_not_deep():
    assert len(expand("y ~ " + " + ".join(f"x{j}" for j in range(5000))).terms) == 5000


def random_expression(rng, depth):
    atoms = [
        "TV",
        "radio",
        "region",
        ".",
        "0",
        "1",
        "2",
        "1e999",
        "'East'",
        "TRUE",
        "`sales`",
        "c()",
    ]
    if not depth or rng.random() < 0.25:
        return rng.choice(atoms)
    a, b, c = (random_expression(rng, depth - 1) for _ in range(3))
    function = rng.choice(FUNCTIONS)
    keyword = rng.choice(["", "df=", "ref=", "raw=", "knots=", "base="])
    mark = rng.choice(["+", "+", "-", "*", ":", "/", "^", "%in%", "==", "<", "&", "|", "~", "%%"])
    calls = [f"{function}({a})"] * 2 + [
        f"{function}({a}, {keyword}{b})",
        f"{function}({a},{b},{c})",
    ]
    return rng.choice([f"{a} {mark} {b}"] * 3 + [f"({a})", f"-{a}", f"!{a}", *calls])


@pytest.mark.filterwarnings("ignore::betahat.BetahatWarning")
def test_any_text_gives_a_fit_or_an_error(marketing):
    rng, data, fitted = random.Random(0), marketing.drop("market").head(40), 0
    for _ in range(4000):
        response = "sales" if rng.random() < 0.8 else random_expression(rng, 2)
        text = f"{response} ~ {random_expression(rng, 3)}"
        if rng.random() < 0.2:
            place = rng.randrange(len(text))
            text = text[:place] + rng.choice("()`'\\,=\0é\ud800 ") + text[place + 1 :]
        options = {rng.choice(["subset", "weights"]): random_expression(rng, 2)}
        with contextlib.suppress(bh.BetahatError):
            fit = bh.lm(text, data, **(options if rng.random() < 0.2 else {}))
            assert str(expand(fit.formula)).count("+") == fit.formula.count("+")
            str(fit), fit.predict(data.head(2))
            fitted += 1
    assert fitted > 300


def test_pi_is_the_number_in_an_angle_and_a_column_elsewhere(marketing, tmp_path):
    fit = bh.lm("sales ~ sin(2*pi*TV/12)", marketing)
    expected = bh.lm("sales ~ s", marketing.with_columns(s=(2 * np.pi * pl.col("TV") / 12).sin()))
    fit.save(tmp_path / "fit.json")
    predicted = bh.load(tmp_path / "fit.json").predict(marketing).table["estimate"]
    np.testing.assert_allclose(predicted, expected.fitted)
    inflation = marketing.rename({"TV": "pi"})
    assert bh.lm("sales ~ log(pi)", inflation).rss == bh.lm("sales ~ log(TV)", marketing).rss
    with pytest.raises(bh.BetahatError, match="the number or the column"):
        bh.lm("sales ~ sin(pi)", inflation)


def test_raw_may_be_abbreviated_as_in_r():
    assert parse("poly(x, 2, raw=T)") == parse("poly(x, 2, raw=TRUE)")
    assert parse("log(T)").columns() == ["T"]


def test_the_logic_of_python_is_translated():
    with pytest.raises(bh.BetahatError, match="Write & for and"):
        parse("x > 0 and z > 0")


def test_removing_an_absent_term_warns(marketing):
    fit = bh.lm("sales ~ TV + region", marketing)
    with pytest.warns(bh.BetahatWarning, match="`- regoin` removes nothing"):
        fit.update(". ~ . - regoin")
    with pytest.warns(bh.BetahatWarning, match="`- region` removes nothing"):
        bh.lm("sales ~ TV:region - region", marketing)
    assert not expand("y ~ . - id", ("x",)).cautions
    assert not fit.update(". ~ . - TV*radio").notes
