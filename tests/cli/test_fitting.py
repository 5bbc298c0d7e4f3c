import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import polars as pl
import pytest

import betahat as bh
from betahat import cli

FIT = ("fit", "example:marketing", "sales ~ TV + radio")


def test_fit_prints_the_summary_or_json(command, marketing):
    fit = bh.lm(FIT[2], marketing)
    assert command(*FIT) == (0, f"{fit}\n", "")
    assert json.loads(command(*FIT, "--json")[1]) == fit.to_dict()


@pytest.mark.parametrize("name", ["out.csv", "out.json", "out.html", "out.txt"])
def test_output_to_a_file(name, command, tmp_path):
    assert command(*FIT, "-o", name) == (0, "", "")
    assert "std_error" in (tmp_path / name).read_text()


def test_save_then_predict(command, marketing):
    fit = bh.lm(FIT[2], marketing)
    command(*FIT, "--save", "model.json")
    command("predict", "model.json", "example:marketing", "--keep", "market", "-o", "all.csv")
    assert pl.read_csv("all.csv")["estimate"].to_list() == pytest.approx(fit.fitted)
    _, printed, _ = command("predict", "model.json", "--at", "TV=100", "radio=20,30", "--json")
    expected = fit.predict({"TV": 100, "radio": [20, 30]}, keep=["TV", "radio"])
    assert json.loads(printed) == expected.to_dict()


def test_merge(command, marketing):
    marketing[:90].write_csv("a.csv")
    marketing[90:].write_csv("b.csv")
    for name in "ab":
        command("fit", f"{name}.csv", FIT[2], "--save", f"{name}.json")
    assert command("merge", "a.json", "b.json") == command(*FIT)
    assert command("merge", "a.json", "--rows", "b.csv") == command(*FIT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("fit", "absent.csv", "y ~ x"), "absent.csv"),
        (("fit", "data.csv", "sales ~ raido"), "^^^^^"),
        (("fit", "data.csv"), "FORMULA"),
        ((*FIT, "--wieghts", "TV"), "--weights"),
        ((*FIT, "-o", "nowhere/out.csv"), "could not be written"),
        (("fit", "data.csv", FIT[2], "-o", "./data.csv"), "also an input"),
        (("fit", "data.csv", FIT[2], "--save", "data.csv"), "also an input"),
        (("predict", "data.csv", "data.csv"), "not a saved fit"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(arguments, message, command, tmp_path):
    shutil.copy(bh.example("marketing"), "data.csv")
    status, printed, errors = command(*arguments)
    assert (status, printed) == (2, "")
    assert message in errors
    assert (tmp_path / "data.csv").read_bytes() == bh.example("marketing").read_bytes()


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_shows_examples(name, command):
    status, printed, _ = command(name, "--help")
    assert status == 0
    assert f"betahat {name} " in printed.partition("Examples")[2]


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_examples_in_the_help_can_be_pasted_from_80_columns(name, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = re.split("[╭┌]", command(name, "--help")[1].partition("Examples")[2])[0]
    lines = re.sub(r"\\ *\n", "", shown).strip().splitlines()
    assert {tuple(shlex.split(line)[:2]) for line in lines} == {("betahat", name)}


def test_the_list_of_commands_says_what_each_is_for(command):
    lines = [line.strip("│| ") for line in command("--help")[1].splitlines()]
    assert {line.split()[0] for line in lines if line.endswith("?")} == set(cli.COMMANDS)


@pytest.mark.parametrize(("name", "remedy"), [("out.xls", ".xlsx"), ("out.png", "--plot")])
def test_text_is_not_written_under_the_name_of_another_format(name, remedy, command, tmp_path):
    status, _, errors = command(*FIT, "-o", name)
    assert (status, remedy in errors, (tmp_path / name).exists()) == (2, True, False)


def test_rows_written_to_a_file_bring_no_note_about_a_table(command):
    assert command("influence", *FIT[1:], "-o", "rows.csv") == (0, "", "")


def program(*arguments, **options):
    line = [sys.executable, "-m", "betahat", *arguments]
    return subprocess.run(line, stderr=subprocess.PIPE, text=True, **options)


def test_version():
    assert program("--version", stdout=subprocess.PIPE).stdout == f"betahat {bh.__version__}\n"


def test_a_closed_pipe_is_silent():
    reading, writing = os.pipe()
    os.close(reading)
    done = program(*FIT, stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_message():
    with open("/dev/full", "w") as full:
        done = program(*FIT, stdout=full)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_at_keeps_the_spelling_of_a_label(command):
    bh.lm("y ~ factor(g)", {"y": [1, 10, 3, 12], "g": ["01", "1"] * 2}).save("model.json")
    rows = json.loads(command("predict", "model.json", "--at", "g=01", "g=1", "--json")[1])["table"]
    assert [row["estimate"] for row in rows] == pytest.approx([2, 11])


def test_mistakes_in_typing_a_command(command):
    assert "Swap them" in command("fit", FIT[2], FIT[1])[2]
    assert "in quotes" in command("fit", FIT[1], "sales", "~", "TV")[2]
    assert "Add --cov HAC." in command(*FIT, "--lags", 2)[2]


def test_advice_is_spelled_for_the_command_line(command):
    assert "--level must lie between 0 and 1" in command(*FIT, "--level", 95)[2]
    assert "--plot-kind must be" in command(*FIT, "--plot", "a.png", "--plot-kind", "pie")[2]
    assert "use --weight-type sampling" in " ".join(command(*FIT, "--weights", "TV")[1].split())


def test_a_level_that_looks_like_advice_is_left_alone(command):
    pl.DataFrame({"g": ["a", 'b cov="HC3"'] * 2, "y": [1, 2, 4, 7]}).write_csv("t.csv")
    command("fit", "t.csv", "y ~ g", "--save", "m.json")
    assert 'cov="HC3"' in command("predict", "m.json", "--at", "g=b cov=HC4")[2]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("Korea, Rep.", [1]),
        ("01,Korea, Rep., 1", [2, 1, 3]),
        ('"Korea, Rep.",Korea', [1, 4]),
        ("01", [2]),
    ],
)
def test_levels_are_taken_as_they_are_spelled(given, expected, command):
    data = {"g": ["Korea, Rep.", "01", "1", "Korea"] * 2, "y": [0, 1, 2, 3, 2, 3, 4, 5]}
    bh.lm("y ~ g", data).save("m.json")
    table = json.loads(command("predict", "m.json", "--at", f"g={given}", "--json")[1])["table"]
    assert [row["estimate"] for row in table] == pytest.approx(expected)


def test_notes_go_to_standard_error_when_a_table_is_written(command, tmp_path):
    (tmp_path / "t.csv").write_text("A title\n\nx,y\n1,2\n2,5\n3,4\n")
    status, _, errors = command("explore", "t.csv", "-o", "out.csv")
    assert (status, errors[:5]) == (0, "Note:")


def test_fit_gives_the_absorbed_effects(command, marketing):
    effects = bh.group_effects(bh.lm("sales ~ TV | region", marketing))
    assert command(*FIT[:2], "sales ~ TV | region", "--effects") == (0, f"{effects}\n", "")


@pytest.mark.parametrize(
    ("arguments", "instead"),
    [
        (["mixed", "example:marketing", "sales ~ TV"], "`betahat fit`"),
        (["compare", "example:marketing", "sales ~ TV", "sales ~ radio + region"], "`betahat cv`"),
    ],
)
def test_a_remedy_names_a_command_and_not_a_function(arguments, instead, command):
    status, _, error = command(*arguments)
    assert status == 2 and instead in error
    assert not re.search("`(lm|rank)`", error)
