"""A quick slice of the calibration study. Its full size is in the benchmarks."""

import pytest
from scipy.stats import binom

from benchmarks.calibration import estimate_error_rates


@pytest.mark.parametrize(
    ("model", "condition", "study_count"),
    [
        ("ordinary", "Skewed", 20),
        ("null", "Small", 30),
        ("exposure", "Skewed", 60),
        ("refitting", "Small", 15),
        ("sandwich", "Small", 40),
        ("counts", "Contaminated", 100),
        ("imputation", "Small", 30),
        ("slopes", "Small", 40),
        ("smooths", "Contaminated", 25),
    ],
)
def test_error_rates_are_consistent_with_five_percent(model, condition, study_count):
    rates = estimate_error_rates(model, condition, study_count)
    assert len(rates) > 2 and rates.iloc[-1] == 0  # the last counts fits that did not converge
    assert (rates <= binom.ppf(0.999, study_count, 0.05) / study_count).all(), rates
