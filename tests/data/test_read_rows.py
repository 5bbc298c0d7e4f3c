"""A row of a file is left out only on proof, and one that may be a summary is an error."""

import numpy as np
import polars as pl
import pytest

import betahat as bh
from betahat.data.formats import delimited
from betahat.data.formats.parsing import Parser
from betahat.data.readers import open_file


@pytest.fixture(params=["whole", "in pieces"])
def read(request, tmp_path, monkeypatch):
    """Read these lines as a file."""
    if request.param == "in pieces":
        monkeypatch.setattr(delimited, "PIECE_BYTES", 4000)

    def read(*lines, **options):
        (path := tmp_path / "a.csv").write_text("".join(f"{line.rstrip()}\n" for line in lines))
        return bh.read(path, **options)

    return read


def shops(n, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.uniform(1, 9, n).round(2), rng.normal(3, 5, n).round(2)
    return pl.DataFrame({"shop": [f"s{i}" for i in range(n)], "x": x, "y": y})


def body(table):
    return table.write_csv(include_header=False)


def summary(label, table, statistic="sum"):
    return f"{label},{getattr(table['x'], statistic)():.2f},{getattr(table['y'], statistic)():.2f}"


@pytest.mark.parametrize("n", [8, 1000])
@pytest.mark.parametrize("label", ["Total", "GRAND TOTAL:", "", "All shops", "Germany"])
def test_a_totals_row_is_left_out_whatever_its_label(label, n, read):
    table = shops(n)
    assert read(table.write_csv(), summary(label, table)).equals(table)


@pytest.mark.parametrize("n", [20, 1000])
def test_a_block_of_summaries_is_left_out(n, read):
    table = shops(n)
    names = {
        "Mean": "mean",
        "Median": "median",
        "SD": "std",
        "Min": "min",
        "Max": "max",
        "N": "len",
    }
    foot = [summary(label, table, statistic) for label, statistic in names.items()]
    assert read(table.write_csv(), "", *foot, "Source: simulated").equals(table)
    assert read(table.write_csv(), summary("", table), summary("", table, "mean")).equals(table)


@pytest.mark.parametrize(
    ("label", "statistic"), [("Subtotal", "sum"), ("North Total", "sum"), ("Average", "mean")]
)
@pytest.mark.parametrize("size", [3, 200])
def test_each_groups_summary_is_left_out(label, statistic, size, read):
    table = shops(4 * size)
    groups = [body(part) + summary(label, part, statistic) for part in table.iter_slices(size)]
    assert read("shop,x,y", *groups, summary("Total", table)).equals(table)


def test_nested_subtotals(read):
    table, lines = shops(24), []
    for country in table.iter_slices(12):
        lines += [body(region) + summary("Total", region) for region in country.iter_slices(4)]
        lines.append(summary("Total", country))
    assert read("shop,x,y", *lines, summary("Total", table)).equals(table)


def test_a_total_changes_no_columns_type(read):
    rows = [f"{2000 + k},{k * k + 3},{k % 3 + 1}" for k in range(9)]
    table = read("year,count,grade", *rows, "Total,231,2.0")
    assert table.height == 9 and set(table.dtypes) == {pl.Int64}


@pytest.mark.parametrize("n", [10, 1000])
@pytest.mark.parametrize("row", ["Total,5.5,6", "Mean,1.23,7.77", ",98765.4,87654.3", "Median,5,3"])
def test_a_last_row_in_doubt_is_an_error_that_an_option_settles(row, n, read):
    lines = shops(n).write_csv(), row
    with pytest.raises(bh.BetahatError, match=rf"line {n + 2} may be a total.*totals=.*footer"):
        read(*lines)
    assert read(*lines, totals="drop").height == read(*lines, footer=1).height == n
    assert read(*lines, totals="keep").height == read(*lines, footer=0).height == n + 1


def test_other_rows_in_doubt(read):
    table = shops(600)
    first, second = table.iter_slices(300)
    for line, lines in [
        (2, [summary("Total", table), body(table)]),
        (2, [summary("World", table), body(table)]),
        (302, [body(first), "Subtotal,1400,900", body(second)]),
        (302, [body(first), summary("", first), body(second), summary("", second)]),
        (302, [body(first), summary("North", first), body(second), summary("South", second)]),
        (602, [body(table), summary("Germany", table.head(-5))]),
        (602, [body(table), "Standard deviation,1.11,7.77"]),
        (602, [body(table), summary("Media", table, "mean")]),
        (603, [body(table), summary("Mean", table, "mean"), "Skewness,0.1,0.3"]),
    ]:
        with pytest.raises(bh.BetahatError, match=rf"line {line} .*totals="):
            read("shop,x,y", *lines)


@pytest.mark.parametrize("label", ["Average", "Total", "N", "All", "Max", "SD", "Total Recall"])
@pytest.mark.parametrize("size", [5, 200])
def test_a_group_with_the_name_of_a_statistic_is_data(label, size, read):
    rng = np.random.default_rng(0)
    labels = np.repeat(["Poor", "Good", label], size)
    for order in (labels, rng.permutation(labels)):
        table = pl.DataFrame({"g": order, "y": rng.normal(10, 2, 3 * size).round(1)})
        assert read(table.write_csv()).equals(table)


def test_a_total_is_proved_beside_a_group_called_average(read):
    table = shops(300).with_columns(shop=np.repeat(["Poor", "Good", "Average"], 100))
    assert read(table.write_csv(), summary("Total", table)).equals(table)


def test_ordinary_tables_keep_every_row(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "a.csv"
    draws = [
        lambda n: rng.normal(size=n).round(rng.integers(1, 4)),
        lambda n: rng.integers(0, 6, n),
        lambda n: np.sort(rng.lognormal(3, 2, n)).round(1),
        lambda n: np.arange(n),
        lambda n: 2 ** np.arange(n) % 4096,
    ]
    for _ in range(150):
        n, width = rng.choice([4, 7, 30]), rng.choice([1, 2, 3, 30])
        table = pl.DataFrame({f"x{j}": draws[rng.integers(5)](n) for j in range(width)})
        table.write_csv(path)
        assert bh.read(path).height == n


def test_the_rows_do_not_depend_on_the_columns_read(tmp_path):
    table = shops(50).with_columns(year=2024)
    (path := tmp_path / "a.csv").write_text(f"{table.write_csv()}{summary('Both', table)},2024\n")
    assert [bh.read(path, columns=name).height for name in table.columns] == [50] * 4


def test_a_row_with_no_values_is_a_footnote_only_if_it_cannot_be_data(read):
    start = "country,x,y\nPeru,1,2\nChad,2,5\nNew Zealand,3,4"
    for row in (
        "Papua New Guinea,,",
        "Papua New Guinea",
        "* Fiji,NA,NA",
        "* Fiji,5",
        "Note: Fiji,5,6",
    ):
        assert read(start, row).height == 4
    for note in (
        "Source: UN, 2024",
        "* estimated,,",
        "\nUN data",
        "All of these are for last year",
    ):
        assert read(start, note).height == 3
    assert read("x,y\n1,2\n2,5\n3,4", "refused,").height == 4


def test_a_first_row_of_words_is_left_out_only_if_they_are_units(read):
    rows = "a,1,2\nb,2,5\nc,3,4"
    for units in (",kg,cm", "text,years,mg/dL", ",(score),", "---,---,---"):
        assert read("id,x,y", units, rows).height == 3
    with pytest.raises(bh.BetahatError, match=r"line 2.*units=1.*units=0"):
        read("id,x,y", "Q4711,refused,refused", rows)
    assert read("id,x,y", "Q4711,refused,refused", rows, missing="refused").height == 4
    assert read("id,x,y", ",refused,", rows).height == 4


def test_notes_give_lines_and_quote_no_cell(tmp_path):
    table = shops(9).with_columns(code=pl.lit("00417"))
    header, rows = table.write_csv().split("\n", 1)
    lines = ["Secret title", header, ",(private),kg,", rows + summary("Total for Kim", table)]
    (path := tmp_path / "a.csv").write_text("\n".join([*lines, "Source: Dr Lee", ""]))
    file = open_file(path)
    assert file.whole(file.names).equals(table)
    notes = " ".join(file.notes)
    assert all(f"ine {line}" in notes for line in (2, 3, 13, 14))
    assert not any(word in notes for word in ("Secret", "private", "Kim", "Lee", "417"))


def test_a_short_table_with_subtotals(read):
    first, second = shops(6).iter_slices(3)
    lines = [body(first), summary("Subtotal", first), body(second), summary("Total", shops(6))]
    assert read("shop,x,y", *lines).height == 6


@pytest.mark.parametrize("n", [4, 8, 50])
def test_evenly_spaced_values_are_not_totals(n, read):
    x = np.arange(n) / 7
    assert read(pl.DataFrame({"x": x, "y": 3 * x}).write_csv()).height == n


@pytest.mark.parametrize("size", [3, 400])
@pytest.mark.parametrize("label", ["North", ""])
def test_subtotals_above_their_rows_are_refused(label, size, read):
    parts = shops(3 * size).iter_slices(size)
    lines = [line for part in parts for line in (summary(label, part), body(part))]
    with pytest.raises(bh.BetahatError, match=r"line 2 .*subtotals.*totals="):
        read("shop,x,y", *lines)


def test_other_averages_at_the_foot_are_in_doubt(read):
    table = shops(500)
    for foot in ("Weighted average,5.31,2.77", "Mean,5,3\nRange,7.97,31.2"):
        with pytest.raises(bh.BetahatError, match=r"line 502 may be a total"):
            read(table.write_csv(), foot)
    assert read(table.write_csv(), "Below average,1.2,-4").height == 501


@pytest.mark.parametrize("divider", ["shop,x,y", "\ufeffshop,x,y", "-----", "----,---,==="])
def test_a_repeated_header_or_a_ruled_line_is_not_data(divider, read):
    table = shops(600)
    first, second = table.iter_slices(300)
    assert read(first.write_csv(), divider, body(second)).equals(table)


def test_a_label_with_dashes_for_values_is_data(read):
    assert read("g,x\na,1\nb,2\nc,---\nd,4").height == 4


@pytest.mark.parametrize(
    "lines",
    [
        ",x,y\nIran,1280,NA\nPeru,1,2\nChad,2,5",
        "x,y\nIran,1280,NA\nPeru,1,2\nChad,2,5",
        ",x,y\nIran,a,b\nPeru,c,d\nChad,a,d",
        ",1940,1945\nIran,1.5,3\nPeru,1,2\nChad,2,5",
    ],
)
def test_the_first_row_below_row_names_is_not_the_header(lines, read):
    assert read(lines)[""].to_list() == ["Iran", "Peru", "Chad"]


@pytest.mark.parametrize(("last", "subset"), [("refused,", None), ("refused,3", "y != 3")])
def test_a_word_in_a_row_left_out_makes_no_factor_of_numbers(last, subset, read):
    table = read("x,y\n1.5,1\n2.5,4\n1.5,2\n3,7", last)
    with pytest.raises(bh.BetahatError, match=r"row 5 has 'refused'"):
        bh.lm("y ~ x", table, subset=subset)


@pytest.mark.parametrize("n", [2, 900])
@pytest.mark.parametrize("form", ["x,y,\n{}2,2,check", "x,,y\n{}2,check,2"])
def test_a_column_with_no_name_is_found_wherever_its_values_start(form, n, read):
    table = read(form.format(("1,2,\n" if form.startswith("x,y") else "1,,2\n") * n))
    assert table.row(-1, named=True) in ({"x": 2, "y": 2, f"V{k}": "check"} for k in (2, 3))


def test_totals_are_found_below_missing_codes_and_units(read):
    rows = [f"s{k},{k * k}.5" for k in range(20)]
    coded = read("shop,x", *["t,refused"] * 20, *rows, "Total,2480", missing="refused")
    assert coded.height == 40
    assert read("shop,x", *(f"{row} kg" for row in rows), "Total,2480 kg").height == 20


def test_a_total_of_all_the_parts_of_a_folder_is_refused(tmp_path):
    table = shops(90)
    for k, part in enumerate(table.iter_slices(30)):
        (tmp_path / f"{k}.csv").write_text(part.write_csv() + summary("Germany", table) * (k == 2))
    with pytest.raises(bh.BetahatError, match=r"2.csv`, line 32 holds the totals"):
        bh.read(tmp_path)
    assert bh.read(tmp_path, totals="keep").height == 91


def wide(n=400):
    rng = np.random.default_rng(1)
    numbers = {f"x{j}": rng.uniform(1, 9, n).round(2) for j in range(16)}
    return pl.DataFrame({"shop": [f"s{i}" for i in range(n)]} | numbers)


def sums(label, table, only=None):
    cells = (c.sum() if only is None or c.name in only else 5.5 for c in table.drop("shop"))
    return ",".join([label, *(f"{cell:.2f}" for cell in cells)])


WIDE = wide()
LONG_FILES = {
    "clean": [body(WIDE)],
    "total": [body(WIDE), sums("Germany", WIDE)],
    "total of unused columns": [body(WIDE), sums("Germany", WIDE, ["x4", "x5"])],
    "first row": [sums("World", WIDE, ["x4", "x5", "x6", "x8", "x9"]), body(WIDE)],
    "subtotal": [body(WIDE[:200]), sums("Subtotal", WIDE[:200], ["x4"]), body(WIDE[200:])],
    "unlabelled subtotal": [body(WIDE[:200]), sums("North", WIDE[:200]), body(WIDE[200:])],
    "subtotal of unused columns": [
        body(WIDE[:20]),
        sums("North", WIDE[:20], ["x4", "x5"]),
        body(WIDE[20:]),
    ],
    "late subtotals of unused columns": [
        line
        for part in WIDE.iter_slices(200)
        for line in (body(part), sums("A", part, ["x4", "x5"]))
    ],
    "late subtotal with no label": [
        body(WIDE[:200]),
        sums("", WIDE[:200], ["x4", "x5"]),
        body(WIDE[200:]),
    ],
    "long row": [body(WIDE[:200]), sums("a", WIDE[:1]) + ",,7", body(WIDE[200:])],
    "long row beside short ones": [
        body(WIDE[:200]),
        sums("a", WIDE[:1]) + ",,7",
        body(WIDE[200:202].drop("x14", "x15")),
        body(WIDE[202:]),
    ],
    "empty row": [body(WIDE[:200]), "," * 16, body(WIDE[200:])],
    "sparse row": [body(WIDE[:200]), ",,,,,7" + "," * 11, body(WIDE[200:])],
    "repeated header": [body(WIDE[:200]), WIDE[200:].write_csv()],
}


@pytest.mark.parametrize("case", LONG_FILES)
def test_a_few_columns_of_a_long_file_have_the_rows_of_all(case, read, monkeypatch):
    def outcome(**options):
        try:
            return read(",".join(WIDE.columns), *LONG_FILES[case], **options)["x1"].to_list()
        except bh.BetahatError as error:
            return str(error)

    expected = outcome()
    monkeypatch.setattr(delimited, "_LONG_BYTES", 0)
    assert outcome(columns="x1") == expected


def test_unused_columns_of_a_long_file_are_parsed_only_at_its_ends(
    tmp_path, monkeypatch, long_files
):
    parsed, scan = [], Parser._scan
    monkeypatch.setattr(Parser, "_scan", lambda *a, **k: parsed.append(t := scan(*a, **k)) or t)
    WIDE.write_csv(path := tmp_path / "a.csv")
    open_file(path).whole(["x1"])
    assert sum(map(len, parsed)) == len(WIDE)
    assert len(parsed) > 3 and sum(piece.width > 4 for piece in parsed) == 2


@pytest.fixture
def long_files(monkeypatch):
    monkeypatch.setattr(delimited, "_LONG_BYTES", 0)
    monkeypatch.setattr(delimited, "PIECE_BYTES", 8000)


def test_a_column_that_is_read_later_is_searched_for_sums(tmp_path, long_files):
    north = sums("North", WIDE[:200], ["x4", "x5"])
    (path := tmp_path / "a.csv").write_text(f"{WIDE[:200].write_csv()}{north}\n{body(WIDE[200:])}")
    fit = bh.lm("x1 ~ x2", path)
    assert fit.update(". ~ . + x3").coef == pytest.approx(bh.lm("x1 ~ x2 + x3", path).coef)
    for _ in range(2):
        with pytest.raises(bh.BetahatError, match="line 202 holds the sums"):
            fit.update(". ~ . + x4")


def test_a_total_that_only_later_columns_show_is_refused(tmp_path, long_files):
    changes = [f"x{j}" for j in range(4, 16)]  # whose sums are no larger than their values
    table = WIDE.with_columns(pl.col(changes).diff().fill_null(0.5).round(2))
    (path := tmp_path / "a.csv").write_text(table.write_csv() + sums("North", table, changes))
    assert bh.read(path).height == 400
    with pytest.raises(bh.BetahatError, match="line 402 is a total"):
        bh.lm("x1 ~ x2", path).update(". ~ . + x4 + x5 + x6")


def test_a_total_of_long_parts_is_found_in_unused_columns(tmp_path, long_files):
    WIDE[:200].write_csv(tmp_path / "1.csv")
    total = sums("Germany", WIDE, [f"x{j}" for j in range(2, 16)])
    (tmp_path / "2.csv").write_text(WIDE[200:].write_csv() + total)
    with pytest.raises(bh.BetahatError, match="line 202 holds the totals of all the parts"):
        bh.read(tmp_path, columns="x1")


@pytest.mark.parametrize("short", ["7,8" + "," * 15, "7,8", '"7\n",8', "7,8\n" + "\n" * 300])
def test_rows_shorter_than_the_first_do_not_make_larger_pieces(short, tmp_path, long_files):
    count = 6000 // short.count("\n") if short.endswith("\n") else 6000
    (path := tmp_path / "a.csv").write_text(WIDE.write_csv() + f"{short}\n" * count + body(WIDE))
    pieces = list(open_file(path).parts(["x0"]))
    assert max(map(len, pieces)) < 200
    assert pl.concat(pieces)["x0"].to_list() == [*WIDE["x0"], *[8] * count, *WIDE["x0"]]
    with path.open("a") as file:
        file.write(sums("a", WIDE[:1]) + ",7\n")
    with pytest.raises(bh.BetahatError, match=f"line {path.read_text().count(chr(10))} "):
        bh.read(path)


@pytest.mark.parametrize("at", [0, 500, 995])
def test_an_infinite_value_is_no_total_and_hides_none(at, read):
    table = shops(1000)
    lines = ["shop,x,y", body(table[:at]), "s,inf,-inf", body(table[at:])]
    assert read(*lines).height == 1001
    assert read(*lines, summary("Total", table)).height == 1001


def test_an_unused_column_of_a_long_file_shows_the_decimal_mark(read, monkeypatch):
    monkeypatch.setattr(delimited, "_LONG_BYTES", 0)
    rows = [f"{k % 7};1.{k + 100};3;{k % 5};1;2;3;4;{k % 3}" for k in range(99)]
    table = read("a;b;c;d;e;f;g;h;i", *rows, "2;1.500;3;2,5;1;2;3;4;1", columns="b")
    assert table["b"][0] == 1100


@pytest.mark.parametrize(("label", "size"), [("North", 3), ("", 40), ("Average", 5), ("Mean", 200)])
def test_means_above_their_rows_are_refused(label, size, read):
    parts = shops(3 * size).iter_slices(size)
    lines = [line for part in parts for line in (summary(label, part, "mean"), body(part))]
    with pytest.raises(bh.BetahatError, match=r"line 2 .*means.*totals="):
        read("shop,x,y", *lines)


@pytest.mark.parametrize("gap", ["", "NA"])
def test_gaps_beside_empty_rows_and_stray_words(gap, read):
    rows = [f"{k % 7},{gap if k % 3 else k / 8},{gap if k > 99 else k % 5}" for k in range(900)]
    expected = pl.read_csv("\n".join(["a,b,c", *rows]).encode(), null_values="NA")
    assert read("a,b,c", *rows).equals(expected)
    assert read("a,b,c", *rows[:500], ",,", *rows[500:]).equals(expected)
    assert read("a,b,c", *rows, "1,refused,2")["b"][-1] == "refused"
