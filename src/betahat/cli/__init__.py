"""The command line. Each command parses, calls one function, and prints."""

from __future__ import annotations

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NoReturn

from betahat import __version__
from betahat.errors import BetahatError, BetahatWarning, FormulaError
from betahat.wording import printable

if TYPE_CHECKING:
    from cyclopts import App

# Each command's module and function. A module is imported only when its command runs.
COMMANDS = {
    "fit": "fitting:fit",
    "predict": "fitting:predict",
    "merge": "fitting:merge",
    "explore": "exploring:explore",
    "explain": "questions:explain",
    "what-if": "questions:what_if",
    "optimize": "optimizing:optimize",
    "anova": "inference:anova",
    "test": "inference:test",
    "compare": "inference:compare",
    "means": "means:means",
    "bootstrap": "resampling:bootstrap",
    "check": "diagnostics:check",
    "influence": "diagnostics:influence",
    "cv": "selection:cv",
    "select": "selection:select",
    "lasso": "penalized:lasso",
    "ridge": "penalized:ridge",
    "gls": "correlated:gls",
    "iv": "correlated:iv",
    "adjust": "causal:adjust",
    "effect": "causal:effect",
    "table": "presenting:table",
    "report": "presenting:report",
}

# What to close when the command ends.
connections = ExitStack()

_HELP = """Linear regression from a table and a formula.

**Examples**

```
betahat fit example:marketing "sales ~ TV + radio + newspaper"
betahat fit ads.csv "sales ~ TV * radio" --save model.json
betahat predict model.json budgets.csv --interval prediction
```
"""


def build_app() -> App:
    from cyclopts import App, Parameter

    app = App(
        "betahat",
        help=_HELP,
        version=f"betahat {__version__}",
        help_format="markdown",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    for name, target in COMMANDS.items():
        app.command(f"{__name__}.{target}", name=name)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and give its exit status. A user's mistake is one message, and status 2."""
    from cyclopts import CycloptsError, UnusedCliTokensError

    try:
        with connections, warnings.catch_warnings():
            warnings.simplefilter("ignore", BetahatWarning)  # the printed notes repeat them
            build_app()(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except UnusedCliTokensError as error:
        return _fail(f"{error} Put a formula, or any value with spaces, in quotes.")
    except (FormulaError, CycloptsError) as error:
        return _fail(str(error))
    except BetahatError as error:
        from betahat.cli.advice import as_typed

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
    print("Error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    return 2


def run() -> NoReturn:
    """The program itself."""
    # On a small file, collecting garbage during imports and tearing the interpreter down would
    # together take a fifth of the time. Output is flushed and files are closed by then.
    gc.set_threshold(200_000)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = main()
    atexit._run_exitfuncs()
    os._exit(status)
