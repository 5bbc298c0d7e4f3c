"""Write the bundled marketing example. It is simulated, and describes no real company.

TV has diminishing returns and works better beside radio. Newspaper does nothing, but its budget
follows radio's, so alone it looks as if it helped.
"""

import numpy as np
import polars as pl

import betahat as bh

MARKETS = 200

rng = np.random.default_rng(2)
tv = rng.uniform(5, 280, MARKETS)
radio = rng.uniform(0, 55, MARKETS)
newspaper = 0.45 * radio + rng.gamma(2, 9, MARKETS)
region = rng.choice(["East", "North", "West"], MARKETS)
mean = 4 + 0.42 * np.sqrt(tv) + 0.05 * radio + 0.0008 * tv * radio + 0.8 * (region == "West")

pl.DataFrame(
    {
        "market": [f"M{number:03}" for number in range(1, MARKETS + 1)],
        "region": region,
        "TV": tv.round(1),
        "radio": radio.round(1),
        "newspaper": newspaper.round(1),
        "sales": (mean + rng.normal(0, 1.1, MARKETS)).round(1),
    }
).write_csv(bh.example("marketing"))
