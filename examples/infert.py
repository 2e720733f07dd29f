"""Infertility after spontaneous and induced abortion, in 83 matched sets."""

from pathlib import Path

import pandas as pd

import jclogit

data = pd.read_csv(Path(__file__).with_name("infert.csv"))
result = jclogit.clogit("case ~ spontaneous + induced + strata(stratum)", data)
print(result.summary())
