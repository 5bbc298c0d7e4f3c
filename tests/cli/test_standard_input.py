"""Standard input, with real processes."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

import betahat as bh

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and /dev/stdin")

FIT = [sys.executable, "-m", "betahat", "fit", "-", "sales ~ TV"]


def test_an_output_never_replaces_the_file_on_standard_input(tmp_path):
    path = shutil.copyfile(bh.example("marketing"), tmp_path / "ads.csv")
    content = path.read_bytes()
    with open(path) as file:
        done = subprocess.run([*FIT, "-o", path], stdin=file, capture_output=True, text=True)
    assert (done.returncode, path.read_bytes()) == (2, content)
    assert "also an input" in done.stderr


def test_ctrl_c_ends_a_wait_for_input_and_leaves_nothing(tmp_path):
    with subprocess.Popen(
        FIT,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not list(tmp_path.glob("betahat-*")) and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.5)  # until the read blocks
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (130, b"")
    assert not list(tmp_path.iterdir())
