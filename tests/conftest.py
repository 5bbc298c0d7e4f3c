import sys

import polars as pl
import pytest

import betahat as bh
from betahat import cli
from betahat.data import source, stored


@pytest.fixture(scope="session")
def marketing():
    """Simulated: market, region, TV, radio, newspaper, sales."""
    return pl.read_csv(bh.example("marketing"))


@pytest.fixture(scope="session")
def penguins():
    return pl.read_csv(bh.example("penguins"))


@pytest.fixture
def block_rows(monkeypatch):
    """Call it with a number to make every later pass use blocks of that many rows."""

    def use(rows):
        monkeypatch.setattr(source, "FEWEST_ROWS", rows)
        monkeypatch.setattr(source, "MOST_ROWS", rows)

    return use


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Run a command in a scratch folder, giving its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = cli.main([str(argument) for argument in arguments])
        sys.stdout.flush()
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def streamed(monkeypatch, tmp_path_factory):
    """Call it with a table to get a folder of its parts, which will be streamed."""
    monkeypatch.setattr(stored, "MOST_LOADED", 0)

    def write(frame, parts=3, suffix="parquet"):
        folder = tmp_path_factory.mktemp("parts")
        for number, part in enumerate(frame.iter_slices(-(-len(frame) // parts))):
            getattr(part, f"write_{suffix}")(folder / f"part-{number}.{suffix}")
        return folder

    return write
