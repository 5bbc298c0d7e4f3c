import json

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
