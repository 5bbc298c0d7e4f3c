"""A progress bar for long work, shown only on a terminal or in a notebook."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

QUIET_SECONDS = 1.0


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress(title: str, total: float | None, unit: str = "") -> Iterator[Callable[[float], None]]:
    """Give a function that advances a bar. The bar appears once the work has proved slow.

    With a `unit`, the bar also counts those units a second.
    """
    started, done = time.monotonic(), 0.0
    bar: Any = None

    def advance(steps: float) -> None:
        nonlocal done, bar
        done += steps
        elapsed = time.monotonic() - started
        if bar is None and elapsed > QUIET_SECONDS and _watched():
            bar = stack.enter_context(_bar())
            bar.add_task(title, total=total, rate="")
        if bar is not None:
            rate = f"{done:,.0f} {unit}, {done / elapsed:,.0f} a second" if unit else ""
            bar.update(bar.task_ids[0], completed=done, rate=rate)

    with ExitStack() as stack:
        yield advance


def _bar() -> Any:
    from rich import progress as parts
    from rich.console import Console

    return parts.Progress(
        parts.TextColumn("{task.description}", markup=False),
        parts.BarColumn(),
        parts.TaskProgressColumn(),
        parts.TextColumn("{task.fields[rate]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
