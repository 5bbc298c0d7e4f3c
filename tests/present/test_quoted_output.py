import runpy
from pathlib import Path
from unittest.mock import Mock

import pytest

import betahat as bh

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "make_pictures.py"))


@pytest.mark.parametrize("name", SCRIPT["PAGES"])
def test_the_manual_quotes_what_is_printed(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    for drawing in ("plot", "report"):
        monkeypatch.setattr(bh, drawing, Mock())
    page = (SCRIPT["DOCS"] / name).read_text("utf-8")
    assert SCRIPT["refreshed"](page) == page, "Run `python examples/make_pictures.py`."
