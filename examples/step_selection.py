"""Step selection, with slopes that vary between pairs of bison."""

from pathlib import Path

import pandas as pd

import jclogit

steps = pd.read_csv(Path(__file__).with_name("bison.csv"))
result = jclogit.clogit(
    "used ~ forest + biomass + pmeadow + (0 + forest + biomass || dyad) + strata(step)", steps
)
print(result.summary())
print(result.group_slopes().loc["biomass"].round(2))
