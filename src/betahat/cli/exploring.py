"""The command `explore`."""

from __future__ import annotations

from typing import Annotated

from cyclopts import Parameter

import betahat as bh
from betahat.cli.options import DataPath, Subset
from betahat.cli.output import Output
from betahat.cli.reading import Reading


def explore(
    data: DataPath,
    /,
    *,
    response: Annotated[str | None, Parameter(help="Correlate each column with this.")] = None,
    by: Annotated[str | None, Parameter(help="Give the means in each group of this.")] = None,
    columns: Annotated[
        list[str] | None, Parameter(help="Describe only these.", consume_multiple=True)
    ] = None,
    subset: Subset = None,
    out: Output = Output(),
    reading: Reading = Reading(),
) -> None:
    """Summarise each column, the missing values and the correlations.

    **Examples**

    ```
    betahat explore example:marketing --response sales
    betahat explore example:penguins --by species --plot pairs.png
    ```
    """
    source = reading.open(data)
    out.show(bh.explore(source, response=response, by=by, columns=columns, subset=subset))
