"""What the program loads before it fits."""

import subprocess
import sys

PROGRAM = """
import atexit, sys
from betahat.cli import run

@atexit.register
def afterwards():
    import numpy

    loaded = {"numpy.f2py.rules", "unittest", "matplotlib", "numba", "pyarrow"} & set(sys.modules)
    numpy.testing.assert_equal(1, 1)
    print("Loaded:", sorted(loaded), flush=True)

sys.argv[1:] = ["fit", "example:marketing", "sales ~ TV"]
run()
"""


def test_a_plain_fit_loads_no_tools_that_it_does_not_use_and_they_still_work():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "Loaded: []"), done.stderr
