"""The command line. Each command parses, calls one function, and prints."""

from __future__ import annotations

import atexit
import gc
import importlib.util
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NoReturn

from betahat import __version__
from betahat.errors import BetahatError, BetahatWarning
from betahat.notes import as_typed
from betahat.wording import printable

if TYPE_CHECKING:
    from cyclopts import App

# Under its heading in the help, each command's module and function, and the question it answers.
# A module is imported only when its command runs.
_HEADINGS = {
    "Look, fit and predict": {
        "explore": ("questions:explore", "What is in this table?"),
        "describe": ("questions:describe", "Who is in the study, group by group?"),
        "fit": ("fitting:fit", "What are the estimates?"),
        "predict": ("fitting:predict", "What does a saved fit predict for new rows?"),
        "merge": ("fitting:merge", "What are the estimates with saved fits pooled, or rows added?"),
    },
    "Test and compare": {
        "anova": ("inference:anova", "Does each term matter?"),
        "test": ("hypotheses:test", "Do the coefficients meet this constraint?"),
        "compare": ("hypotheses:compare", "Is the larger model better, or do two groups differ?"),
        "means": ("inference:means", "How do the groups' adjusted means compare?"),
        "importance": ("experiments:importance", "Which predictor matters most?"),
        "power": ("experiments:power", "How many rows does the next study need?"),
        "bootstrap": ("inference:bootstrap", "What are the intervals without assuming normality?"),
    },
    "Check and choose a model": {
        "check": ("diagnostics:check", "Can I trust this fit?"),
        "influence": ("diagnostics:influence", "Which rows move it most?"),
        "cv": ("selection:cv", "How well does it predict new rows?"),
        "select": ("selection:select", "Which terms should it have?"),
        "lasso": ("penalized:lasso", "Which of many predictors should stay?"),
        "ridge": ("penalized:ridge", "What if many predictors are correlated?"),
        "gls": ("correlated:gls", "What if the errors are correlated or unequal?"),
        "mixed": ("mixed:mixed", "What if the data are grouped, or measured repeatedly?"),
    },
    "Handle skew and outliers": {
        "boxcox": ("remedies:boxcox", "Would a log or a power of the response fit better?"),
        "robust": ("remedies:robust", "What are the estimates if outliers count for less?"),
        "quantile": ("remedies:quantile", "What predicts the median, or another quantile?"),
    },
    "Ask about causes": {
        "adjust": ("causal:adjust", "Is this effect confounded?"),
        "effect": ("causal:effect", "What does a treatment do on average?"),
        "iv": ("correlated:iv", "What is the effect, estimated with instruments?"),
    },
    "Answer a client": {
        "explain": ("questions:explain", "What does it mean, in sentences?"),
        "what-if": ("questions:what_if", "What if I change something?"),
        "calibrate": ("experiments:calibrate", "Which predictor value gives this response?"),
        "optimize": ("questions:optimize", "How do I split a budget?"),
        "table": ("presenting:table", "How do models look side by side?"),
        "report": ("presenting:report", "What do I hand over?"),
    },
}
COMMANDS = [name for commands in _HEADINGS.values() for name in commands]

# The files that the running command has read, which none of its outputs may replace.
inputs: list[str] = []
# What to close when it ends.
connections = ExitStack()

_HELP = """Linear, generalised linear and mixed models, from a table and a formula.

`betahat COMMAND --help` gives a command's options.

**Examples**

```
betahat fit example:marketing "sales ~ TV + radio + newspaper"
betahat fit example:penguins "sex ~ body_mass_g + species" --family binomial
betahat fit ads.csv "sales ~ TV * radio" --save model.json
betahat predict model.json budgets.csv --interval prediction
```
"""


def build_app(running: str | None = None) -> App:
    """The command that is `running` has its docstring for help, and the others one line."""
    from cyclopts import App, Group, Parameter

    app = App(
        "betahat",
        help=_HELP,
        version=f"betahat {__version__}",
        help_format="markdown",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    for place, (heading, commands) in enumerate(_HEADINGS.items()):
        group = Group(heading, sort_key=place)
        for order, (name, (target, question)) in enumerate(commands.items()):
            line = None if name == running else question
            app.command(f"{__name__}.{target}", name, help=line, group=group, sort_key=order)
    app["--help"].group = app["--version"].group = Group("Options", sort_key=len(_HEADINGS))
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and give its exit status. A user's mistake is one message, and status 2."""
    from cyclopts import CycloptsError, UnusedCliTokensError

    words = sys.argv[1:] if arguments is None else arguments
    running = next((word for word in words if word in COMMANDS), None)
    inputs.clear()
    try:
        with connections, warnings.catch_warnings():
            warnings.simplefilter("ignore", BetahatWarning)  # the printed notes repeat them
            build_app(running)(words, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except UnusedCliTokensError as error:
        return _fail(
            f"{error} Put a formula, or any value with spaces, in quotes. "
            "For several values, repeat the option: --keep a --keep b."
        )
    except CycloptsError as error:
        return _fail(f"{error}\nAdd --help to see what is expected.")
    except BetahatError as error:
        return _fail(as_typed(str(error)))
    except MemoryError:
        return _fail("There is not enough memory for this. Use fewer columns or levels.")
    except BrokenPipeError:
        return 141
    except OSError as error:
        return _fail(f"{error.filename or 'Input or output'} failed: {error.strerror or error}.")
    except KeyboardInterrupt:
        return 130
    return 0


def _fail(message: str) -> int:
    with suppress(OSError):  # the status still says that it failed
        print("Error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return 2


def _defer_numpy_tools() -> None:
    """Let NumPy's Fortran and testing tools load on first use, by `importlib`'s own recipe.

    SciPy touches every name in NumPy, and importing these two is a tenth of a small fit's time.
    """
    import numpy

    for name in ("f2py", "testing"):
        if name not in vars(numpy) and (spec := importlib.util.find_spec(f"numpy.{name}")):
            spec.loader = importlib.util.LazyLoader(spec.loader)  # type: ignore[arg-type]
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            setattr(numpy, name, module)


def run() -> NoReturn:
    """The program itself."""
    # On a small file, collecting garbage during imports and tearing the interpreter down would
    # together take a fifth of the time. Output is flushed and files are closed by then.
    gc.set_threshold(200_000)
    # Python gives None for a stream that is closed. Printing a result must then be an error.
    sys.stdout = sys.stdout or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    if any(word in COMMANDS for word in sys.argv[1:]):  # the list of commands needs no NumPy
        _defer_numpy_tools()
    status = main()
    atexit._run_exitfuncs()
    os._exit(status)
