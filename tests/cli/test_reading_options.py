import inspect
import json
from dataclasses import fields
from pathlib import Path

import pytest

import betahat as bh
from betahat.cli.reading import Reading


def test_every_option_of_read_is_an_option_of_the_commands():
    options = set(inspect.signature(bh.read).parameters) - {"path", "columns"}
    assert options <= {field.name for field in fields(Reading)}


def test_options_reach_the_reader(command):
    Path("a.txt").write_text("junk\n1.000:1\n3.000:2\n-99:3\n7.000:4\n9:9\n")
    options = ["--sep", ":", "--decimal", ",", "--skip", 1, "--no-header", "--footer", 1]
    status, out, _ = command("fit", "a.txt", "V1 ~ V2", *options, "--missing", "-99", "--json")
    assert status == 0
    assert [row["estimate"] for row in json.loads(out)["table"]] == pytest.approx([-1000, 2000])


def test_an_ambiguous_value_names_its_option(command):
    Path("a.csv").write_text("y,day\n1,01/02/2024\n2,02/02/2024\n4,03/02/2024\n")
    status, _, errors = command("fit", "a.csv", "y ~ day")
    assert status == 2 and "--dates dmy" in " ".join(errors.split())
    assert command("fit", "a.csv", "y ~ day", "--dates", "dmy")[0] == 0
