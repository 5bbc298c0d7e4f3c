"""A whole process that compiles its kernels, beside one that finds them in the cache."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial

from harness import Race

_FIRST_CALL = """
import betahat as bh
print(bh.{function}("sales ~ TV * radio", bh.example("marketing")).table["{column}"].to_list())
"""


def process(script, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))


def cold(script):
    with tempfile.TemporaryDirectory() as cache:
        return process(script, cache)


def race_first_call():
    for function, column in (("elastic_net", "cv_mse"), ("best_subsets", "rss")):
        script = _FIRST_CALL.format(function=function, column=column)
        with tempfile.TemporaryDirectory() as cache:
            process(script, cache)
            peers = {"itself, once cached": (partial(process, script, cache), 0.15)}
            yield Race(f"{function}, first call, whole process", partial(cold, script), peers)
