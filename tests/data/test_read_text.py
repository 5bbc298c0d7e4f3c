"""Text files as they are really saved. Each must give the clean table, or name what is unclear."""

import bz2
import datetime
import gzip
import io
import lzma
import pickle
import random
import sys
import zipfile

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import betahat as bh
from betahat.data.formats import delimited, streams, text_file
from betahat.data.readers import open_file

CLEAN = """city,price,units
São Paulo,1250.5,12
Zürich,-80.25,1300
New York,,7
Zürich,3.75,41
Lima,19.5,2
"""
TABLE = pl.read_csv(CLEAN.encode())
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def column(saved):
    """Read these cells as a column beside a counter."""

    def read(*cells, sep="\t", **options):
        rows = "".join(f"{row}{sep}{cell}\n" for row, cell in enumerate(cells))
        return bh.read(saved(f"row{sep}x\n{rows}"), **options)["x"].to_list()

    return read


@pytest.fixture
def small_pieces(monkeypatch):
    """Make a few thousand rows behave as a long file does."""
    monkeypatch.setattr(delimited, "PIECE_BYTES", 5000)
    monkeypatch.setattr(text_file, "_HEAD_BYTES", 2000)


FORMS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows": SEMICOLONS.encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "semicolons": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1250", "1.250").replace("1300", "1.300"),
    "thousands spaces": SEMICOLONS.replace("1250", "1\u202f250").replace("1300", "1 300"),
    "thousands commas": CLEAN.replace("1250.5", '"$1,250.50"').replace("1300", '"1,300"'),
    "brackets": CLEAN.replace("-80.25", "(80.25)"),
    "typographic minus": CLEAN.replace("-", "−"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2).replace("7\n", "7\r"),
    "bars": CLEAN.replace(",", "|"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "space after comma": CLEAN.replace(",", ", "),
    "quoted after a space": CLEAN.replace(",12\n", ', "12"\n'),
    "title": "Sales, by city\n\n" + CLEAN,
    "title above semicolons": "Sales, by city;;\n;;\n" + SEMICOLONS,
    "comments": "# Exported by a, b, c\n# Source: tills\n" + CLEAN,
    "group names": ",Values,\n" + CLEAN,
    "units": f"{HEADER}\n,EUR,boxes\n{BODY}",
    "totals": CLEAN + "Total,1193.5,1362\n",
    "unlabelled totals": CLEAN + ",1193.5,1362\n",
    "totals and a note": CLEAN + "Total,1193.5,1362\n\nSource: tills, 2024\n",
    "empty rows": CLEAN.replace("Lima", "\n,,\n  \nLima") + ",,\n\n",
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "spaces in names": CLEAN.replace(HEADER, "city , price,units "),
    "error cell": CLEAN.replace(",,", ",#DIV/0!,"),
    "padded with nul": CLEAN.replace("Lima", "Lima\0\0"),
    "dash": CLEAN.replace(",,", ",-,"),
    "nan": CLEAN.replace(",,", ",NaN,"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(SEMICOLONS.encode("cp1252")),
    "aligned": 'city  price units\n"São Paulo" 1250.5 12\n Zürich\t-80.25  1300\n'
    '"New York"  NA  7\nZürich   3.75 41\nLima  19.5   2\n',
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_table(form, saved):
    path = saved(FORMS[form])
    assert_frame_equal(bh.read(path), TABLE, check_dtypes=False, check_exact=True)
    for name in TABLE.columns:
        alone = pl.concat(open_file(path).parts([name]))
        assert alone[name].to_list() == TABLE[name].to_list()


def test_zip_and_standard_input(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", CLEAN)
    assert_frame_equal(bh.read(tmp_path / "a.zip"), TABLE)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CLEAN.encode()))))
    assert_frame_equal(bh.read("-"), TABLE)
    assert_frame_equal(bh.read("-", columns="Units"), TABLE[["units"]])


def test_a_glob_is_read_as_one_table(saved):
    saved(CLEAN, "1.csv")
    folder = saved(SEMICOLONS, "2.csv").parent
    assert_frame_equal(bh.read(folder / "*.csv"), pl.concat([TABLE, TABLE]))


@pytest.mark.parametrize(
    "content",
    [
        '"","y","x"\n"1",2.5,1\n"2",3.5,3\n"3",4,4\n"4",9,5\n',  # write.csv
        '"y" "x"\n"1" 2.5 1\n"2" 3.5 3\n"3" 4 4\n"4" 9 5\n',  # write.table
        "y\tx\na\t2.5\t1\nb\t3.5\t3\nc\t4\t4\nd\t9\t5\n",
    ],
)
def test_row_names_are_no_part_of_the_dot(content, saved):
    fit = bh.lm("y ~ .", saved(content))
    assert list(fit.coef) == ["Intercept", "x"]
    assert fit.coef["x"] == pytest.approx(np.polyfit([1, 3, 4, 5], [2.5, 3.5, 4, 9], 1)[0])


@pytest.mark.parametrize(("sep", "marks"), [("\t", ",."), (";", ".,")])
def test_formatted_totals_and_numbered_notes_are_left_out(sep, marks, saved):
    rows = [[f"shop {n}", 1000.5 * n, 2000.25 + n * n] for n in range(1, 7)]
    rows.append(["Total", *(sum(row[at] for row in rows) for at in (1, 2))])
    local = str.maketrans(",.", marks)
    lines = [sep.join([a, *(f"${v:,.2f}".translate(local) for v in b)]) for a, *b in rows]
    foot = ["Notes:", "1. Prices of 2005", "2. The last is provisional", ""]
    file = open_file(str(saved("\n".join([sep.join(["shop", "a", "b"]), *lines, *foot]))))
    assert file.whole(["a"])["a"].to_list() == [row[1] for row in rows[:-1]]


def test_ordinary_rows_are_not_taken_for_totals_or_units(saved):
    ratings = "rating,y\nGood,NA\nAverage,2\nPoor,3\nAverage,4\n"
    assert bh.read(saved(ratings)).height == 4
    assert bh.read(saved("g,y,x\na,lost,NA\nb,1,2\nc,2,5\nd,NA,NA\n")).height == 4


def test_headers(saved):
    assert bh.read(saved("country,2019,2020\nPeru,1.5,2\nChad,3,4\n")).columns[1] == "2019"
    bare = saved("1.5,2\n2.5,3\n3.5,5\n")
    with pytest.raises(bh.BetahatError, match="header=False"):
        bh.read(bare)
    assert bh.read(bare, header=False).to_dict(as_series=False)["V2"] == [2, 3, 5]
    assert bh.read(saved("a,b,c\nd,e,f\n" + CLEAN), skip=1, header=2).equals(TABLE)
    twice = open_file(saved("x,x\n1,2\n"))
    assert twice.names == ["x", "x_2"] and "x_2" in twice.notes[0]
    assert bh.read(saved("unit price\n1.5\n2\n"))["unit price"].to_list() == [1.5, 2]
    assert bh.read(saved("^a.*$,*\n1,b\n")).rows() == [(1, "b")]


def test_numbers(column):
    assert column("12%", "7.5 %", "0") == [0.12, 0.075, 0]
    assert column("€1.234,50", "-€3,00", "7") == [1234.5, -3, 7]
    assert column("12,34,567.5", "5-", "１２") == [1234567.5, -5, 12]
    assert column("1.234", "2.5", sep=";") == [1.234, 2.5]
    assert column("1.234", "987", sep=";", decimal=",") == [1234, 987]
    assert column("1", "-99", "-99.0", "refused", missing=[-99, "refused"]) == [1, None, None, None]
    assert column(*(f"{k}.5 kg" for k in range(20))) == [k + 0.5 for k in range(20)]
    assert column("5 mg", "10 mg", "5 mg") == ["5 mg", "10 mg", "5 mg"]


@pytest.mark.parametrize(
    ("cells", "sep", "message"),
    [
        (["987", "1.234"], ";", r"'1\.234' in line 3.*decimal="),
        (["987", "1,234"], "\t", r"'1,234' in line 3.*decimal="),
        (["1.5", "2.5", "3,5"], "\t", "'3,5' in line 4"),
        (["5%", "0.07"], "\t", r"'0\.07' in line 3"),
        (["$5", "€7"], "\t", "'€7' in line 3"),
        (["01/02/2024", "03/04/2024"], ",", "'01/02/2024' in line 2.*dates="),
        (["2024-01-02", "2024-02-30", "2024-03-01"], ",", "'2024-02-30' in line 3"),
        (["2024-01-02", "soon", "2024-03-01"], ",", "'soon' in line 3"),
    ],
)
def test_two_readings_are_an_error(cells, sep, message, column):
    with pytest.raises(bh.BetahatError, match=message):
        column(*cells, sep=sep)
    assert column(*cells, sep=sep, text="x") == cells


def test_an_unclear_column_matters_only_if_it_is_used(saved):
    path = saved("y,x,day\n1,2,01/02/2024\n2,3,02/02/2024\n4,4,03/02/2024\n")
    assert bh.lm("y ~ x", path).coef["x"] == pytest.approx(1.5)
    with pytest.raises(bh.BetahatError, match="dates="):
        bh.lm("y ~ day", path)
    assert bh.lm("y ~ day", bh.read(path, dates="dmy")).coef["day"] == pytest.approx(1.5)


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%Y/%m/%d",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%y",
    ],
)
def test_dates(form, column):
    days = [datetime.date(2024, 1, 31), datetime.date(1999, 5, 3)]
    assert column(*(day.strftime(form) for day in days), "NA") == [*days, None]


def test_serial_dates_stay_numbers_with_a_note(saved):
    fit = bh.lm("y ~ date", saved("y,date\n1,45547\n2,45548\n4,45549\n"))
    assert fit.coef["date"] == pytest.approx(1.5)
    assert any("1899" in note for note in fit.notes)


def test_times_are_in_utc(column):
    moment = datetime.datetime(2024, 3, 15, 13, 5)
    spellings = ["2024-03-15 13:05", "2024-03-15T13:05:00.0Z", "2024-03-15T15:05:00+02:00"]
    assert column(*spellings, "3/15/2024 1:05 PM") == [moment] * 4
    assert column("2024-03-15", spellings[0]) == [datetime.datetime(2024, 3, 15), moment]


def test_labels_and_codes(column):
    assert column("None", "Half", "NA", "-") == ["None", "Half", None, "-"]
    assert column("EU", "NA", "APAC") == ["EU", "NA", "APAC"]
    assert column("EU", "NA", missing="NA") == ["EU", None]
    assert column("ZA", "NA", text="x") == ["ZA", "NA"]
    assert column("TRUE", "false", "") == [True, False, None]
    assert column("007", "7", "12") == ["007", "7", "12"]
    long = [str(10**17 + 1), str(10**17 + 2)]
    assert column(*long) == [10**17 + 1, 10**17 + 2]
    assert column(*long, "NA") == [*long, None]
    assert column("1" * 20, "2" * 20) == ["1" * 20, "2" * 20]


def test_a_stray_word_is_refused_only_by_a_model_that_uses_it(saved):
    path = saved("y;x;depth\n1;2;1,5\n2;3;3l,5\n4;4;1.200,5\n5;5;7\n")
    assert bh.read(path)["depth"].to_list() == ["1.5", "3l,5", "1200.5", "7"]
    assert bh.lm("y ~ x", path).n == 4
    with pytest.raises(bh.BetahatError, match="row 2 has '3l,5'"):
        bh.lm("y ~ depth", path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("x\n1,5\n2,25\n3,5\n", "line 2.*`sep`"),
        (CLEAN.replace("Lima", "Lima, Peru"), "line 6.*4 cells"),
        (CLEAN.replace("New York", '"New York'), "quote in line 4"),
        (CLEAN[:-4], "cut short"),
        (gzip.compress(CLEAN.encode())[:-20], "cut short"),
        (lzma.compress(CLEAN.encode())[:-20], "cut short"),
        ("a b c\n1 2 3\n4 5\n6 7 8\n1 2 3\n2 3 4\n3 4 5\n4 5 6\n5 6 7\n6 7 8\n", "line 3.*2 cells"),
        (CLEAN.encode("utf-16-le"), "encoding="),
    ],
)
def test_a_damaged_file_is_named(content, message, saved):
    with pytest.raises(bh.BetahatError, match=message) as caught:
        file = open_file(saved(content))
        file.whole(file.names[:1])
    assert "data.csv" in str(caught.value)


def test_a_quote_inside_a_cell_is_kept(column):
    assert column('5" pipe', "tap", '6" pipe') == ['5" pipe', "tap", '6" pipe']


@pytest.mark.parametrize(
    "options",
    [{"sep": "::"}, {"decimal": ";"}, {"encoding": "x"}, {"header": 0}, {"skip": -1}, {"sheet": 1}],
)
def test_a_bad_option_is_refused(options, saved):
    with pytest.raises(bh.BetahatError, match=next(iter(options))):
        bh.read(saved(CLEAN), **options)


def long_table(rows=1500):
    """Columns whose type shows only near the end."""
    rng = np.random.default_rng(0)
    late = [None] * (rows - 3)
    return pl.DataFrame(
        {
            "y": rng.normal(size=rows),
            "count": [*map(str, range(rows - 1)), "2.5"],
            "code": [*map(str, range(rows - 1)), "A7"],
            "sparse": [*late, "a", "b", "a"],
            "remark": rng.choice(['two\nlines, "quoted"', "one"], rows),
            "day": ["01/02/2024"] * (rows - 1) + ["13/02/2024"],
        }
    )


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda raw: raw.decode().encode("utf-16")])
@pytest.mark.parametrize("foot", ["", "\nSource: simulated\n"])
def test_a_long_file_is_the_same_whole_and_in_parts(pack, foot, saved, small_pieces):
    table = long_table()
    path = saved(pack((table.write_csv() + foot).encode()))
    expected = table.with_columns(
        pl.col("count").cast(pl.Float64), pl.col("day").str.to_date("%d/%m/%Y")
    )
    assert_frame_equal(open_file(path).whole(table.columns), expected, check_exact=True)
    stored = pickle.dumps(open_file(path))
    parts = list(pickle.loads(stored).parts(table.columns))
    assert len(parts) > 5 and len(stored) < 5000
    assert_frame_equal(pl.concat(parts), expected, check_exact=True)
    assert sum(part.height for part in open_file(path).parts(["day"])) == table.height


def test_late_faults_in_a_long_file_are_found(saved, small_pieces):
    start = "y,x\n" + "".join(f"{row}.5,{row}\n" for row in range(2000))
    for ending, message in [
        (b"1,5,3\n2.5,4\n", "line 2002"),
        (b"2.5", "cut short"),
        (b"2.5,caf\xc3\xa9\n2.5,caf\xe9\n", "encoding="),
    ]:
        with pytest.raises(bh.BetahatError, match=message):
            list(open_file(saved(start.encode() + ending)).parts(["y"]))
    last = list(open_file(saved(start + '"1,200.5",3\n#N/A,4\n')).parts(["y"]))[-1]
    assert last["y"].to_list()[-2:] == [1200.5, None]


def dated_table(rows=2000):
    first = datetime.date(2020, 1, 1)
    days = [first + datetime.timedelta(row % 900) for row in range(rows)]
    return pl.DataFrame({"count": range(rows), "day": days, "y": np.arange(rows) + 0.5})


@pytest.mark.parametrize(
    ("name", "cell", "value"),
    [
        ("count", "2.5", 2.5),
        ("count", "n/a", None),
        ("count", "A7", "A7"),
        ("count", "007", "007"),
        ("count", "5%", bh.BetahatError),
        ("count", "9" * 25, "9" * 25),
        ("day", "31 Jan 2024", datetime.date(2024, 1, 31)),
        ("day", "-", None),
        ("day", "24-01-31", bh.BetahatError),
        ("day", "2024-02-30", bh.BetahatError),
        ("day", "soon", bh.BetahatError),
    ],
)
def test_an_odd_cell_in_the_middle_of_a_stream(name, cell, value, saved, small_pieces):
    table = dated_table().cast(pl.String)
    path = saved(table.with_columns(table[name].scatter(1000, cell)).write_csv())
    parts = open_file(path).parts([name])
    if value is bh.BetahatError:
        with pytest.raises(value, match=f"`{name}` has .* in line"):
            list(parts)
    else:
        assert pl.concat(parts)[name][1000] == value


@pytest.mark.parametrize(("cell", "label"), [(" b ", "b"), ("NA", None), ("'=b", "=b"), ("7", "7")])
def test_a_late_cell_among_plain_words_is_tidied(cell, label, saved, small_pieces):
    rows = [f"{row % 7}.5,{cell if row == 1500 else 'a'}" for row in range(2000)]
    labels = bh.read(saved("\n".join(["y,g", *rows, ""])))["g"]
    assert labels[1500] == label and (labels == "a").sum() == 1999


def test_a_clean_file_is_parsed_once(saved, monkeypatch, penguins):
    calls, scan = [], pl.scan_csv
    monkeypatch.setattr(pl, "scan_csv", lambda *a, **k: calls.append(a) or scan(*a, **k))
    path = saved(pl.concat([penguins] * 30).write_csv(null_value="NA"))
    assert_frame_equal(bh.read(path), pl.concat([penguins] * 30))
    assert len(calls) == 1


def test_any_text_gives_a_table_or_an_error(saved):
    rng = random.Random(0)
    marks = [*',,;\t "\n\n\r.-%$(0', "NA", "Total", "1/2/24", "1e999", "é", "9" * 20, "\0", "٣"]
    tables = 0
    for _ in range(300):
        text = list(rng.choice([CLEAN, SEMICOLONS, "x\n1\n2\n"]))
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(len(text) + 1)
            text[at : at + rng.choice([0, 1, 9])] = [rng.choice(marks)]
        try:
            file = open_file(saved("".join(text)))
            whole = file.whole(file.names)
        except bh.BetahatError:
            continue
        assert pl.concat(open_file(file.path).parts(file.names)).equals(whole)
        tables += 1
    assert tables > 50


def test_a_late_thousands_point_is_not_a_decimal_one(saved, small_pieces):
    path = saved("y;n\n" + "".join(f"{row},5;{row}\n" for row in range(2000)) + "1.234;2.345\n")
    for table in (bh.read(path), pl.concat(open_file(path).parts(["y", "n"]))):
        assert table.rows()[-2:] == [(1999.5, 1999), (1234, 2345)]


@pytest.mark.parametrize(
    ("early", "late", "values"),
    [
        ("94110", "02134", ["94110", "02134"]),
        ("7", "2,5", [7, 2.5]),
        ("1.200", "2,5", [1200, 2.5]),
        ("", "Köln", [None, "Köln"]),
        ("01/02/2024", "13/02/2024", [datetime.date(2024, 2, 1), datetime.date(2024, 2, 13)]),
        ("pending", "$5", [None, 5]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_late_cells_count_as_early_ones_do(early, late, values, encoding, saved, small_pieces):
    def text(cells):
        return "".join(f"{at % 7}\t{cell}\n" for at, cell in enumerate(cells)).encode(encoding)

    missing = {"missing": "pending"}
    path = saved(b"k\tx\n" + text([early] * 3000 + [late] * 2))
    for table in (bh.read(path, **missing), pl.concat(open_file(path, **missing).parts(["x"]))):
        assert table["x"].gather([0, -1]).to_list() == values
    saved(b"k\tx\n" + text([early] * 3), "part-1.tsv")
    folder = saved(b"k\tx\n" + text([late] * 2), "part-2.tsv").parent
    assert bh.read(folder / "*.tsv", **missing)["x"].gather([0, -1]).to_list() == values


def test_a_decimal_comma_late_in_another_column_settles_the_points(saved, small_pieces):
    path = saved("x\ty\n" + "1.200\t3\n1.300\t4\n" * 1500 + "1.400\t2,5\n")
    assert bh.read(path, columns="x")["x"][0] == 1200


@pytest.mark.parametrize(
    ("one", "other", "message"),
    [
        (["$10", "$21"], ["¥4000", "¥5100"], "2.csv.*¥"),
        (["10%", "21%"], ["0.4", "0.5"], "2.csv.*%"),
        ([f"{n} kg" for n in range(20)], [f"{n} lb" for n in range(15)], "2.csv.*kg"),
        (["13/01/2024"], ["01/13/2024"], "not a date like the others"),
    ],
)
def test_parts_that_disagree_are_an_error(one, other, message, saved):
    for name, cells in (("1.csv", one), ("2.csv", other)):
        folder = saved("k,x\n" + "".join(f"1,{cell}\n" for cell in cells), name).parent
    with pytest.raises(bh.BetahatError, match=message):
        bh.read(folder)


def test_two_digit_years(column):
    def years(*cells, **options):
        return [day.year for day in column(*cells, **options)]

    assert years("25/03/98", "25/03/24") == [1998, 2024]
    with pytest.raises(bh.BetahatError, match=r"'25/03/65' in line 3.*century="):
        years("25/03/98", "25/03/65")
    assert years("25/03/98", "25/03/65", "25/03/04", century=1930) == [1998, 1965, 2004]
    assert years("25-Mar-12", "25 Mar 2012", century=1900) == [1912, 2012]
    with pytest.raises(bh.BetahatError, match=r"'25/03/19' in line 3.*century="):
        years("25/03/75", "25/03/19")


def test_a_two_digit_year_of_birth_needs_its_century(saved):
    with pytest.raises(bh.BetahatError, match="century="):
        bh.read(saved("k,birth_date\n1,25/03/21\n2,26/03/24\n"))


def test_dashed_dates_with_two_digit_years(column):
    with pytest.raises(bh.BetahatError, match=r"year may be first or last.*dates="):
        column("25-03-50", "26-04-51")
    assert column("25-03-50", dates="dmy", century=1900) == [datetime.date(1950, 3, 25)]
    assert column("20-45-77", "10-11-12") == ["20-45-77", "10-11-12"]


@pytest.mark.parametrize(
    "start", ["x^2,y\n1,2\n", "g,y\nx^2,2\n", "t,y\n2024-01-01T10:00+05:30,2\n"]
)
def test_a_sound_file_is_not_called_damaged(start, saved):
    assert bh.read(saved(start + start.split("\n")[1] + "\n"))["y"].to_list() == [2, 2]


def test_tabs_and_spaces_mixed(saved, small_pieces):
    assert bh.read(saved("id  x\ty\n1 0.5\t2\n2\t1.5  3\n3   2.5 7\n"))["y"].to_list() == [2, 3, 7]
    assert bh.read(saved("id\tx\ty\n1 0.5 2\n2 1.5 3\n3 2.5 7\n"))["y"].to_list() == [2, 3, 7]
    path = saved("id\tx\ty\n" + "1\t0.5\t2\n" * 2000 + "2 1.5\t3\n1\t0.5\t2\n")
    with pytest.raises(bh.BetahatError, match=r'line 2002.*sep="space"'):
        bh.read(path, columns="x")
    assert bh.read(path, sep="space")["x"][2000] == 1.5


def test_lines_are_counted_past_cells_of_several_lines(saved):
    with pytest.raises(bh.BetahatError, match="'€7' in line 5"):
        bh.read(saved('a,x\n"one\ntwo\nthree",$5\nfour,€7\n'))


@pytest.mark.parametrize("spelling", ["-nan", "NAN", "+NaN"])
@pytest.mark.parametrize("beside", ["2.5", "$2.5"])
def test_any_spelling_of_nan_is_missing_among_numbers(spelling, beside, column):
    assert column("1.5", beside, spelling, "3.5") == [1.5, 2.5, None, 3.5]
    assert column("Ann", "Nan", "Bo") == ["Ann", "Nan", "Bo"]


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_a_packed_file_is_sized_by_what_it_holds(pack, tmp_path):
    content = b"a,b\n" + b"1,2\n3,5\n" * 20_000
    (plain := tmp_path / "a.csv").write_bytes(content)
    (packed := tmp_path / "a.packed").write_bytes(pack(content))
    assert open_file(packed).size == open_file(plain).size


def test_an_interrupted_read_closes_its_file(saved, small_pieces, monkeypatch):
    file, opened = open_file(saved("a,b\n" + "1,2\n3,5\n" * 5000)), []
    unpacking = streams._unpacking
    monkeypatch.setattr(streams, "_unpacking", lambda f, m: opened.append(f) or unpacking(f, m))

    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(delimited.Parser, "by_polars", interrupt)
    with pytest.raises(KeyboardInterrupt) as kept:
        file.whole(["a"])
    assert kept.tb and opened and all(each.closed for each in opened)
