import numpy as np

from jclogit.formula.syntax import general_products, plain_products

NAMES = ["x", "y2", "_z", "C", "I", "e1", "in", "if", "None", "strata", "log", "é", "a.b", "1"]


def test_the_shortcut_for_plain_sums_agrees_with_formulaic():
    rng, taken = np.random.default_rng(0), 0
    for _ in range(400):
        pieces = list(rng.choice(NAMES, rng.integers(1, 5)))
        labels = rng.choice([", ", ",", " , "]).join(rng.choice(NAMES[:6], rng.integers(1, 3)))
        pieces.insert(rng.integers(len(pieces) + 1), f"strata({labels})")
        right = rng.choice(["+", " + ", "  +\t", " - ", ":"], p=[0.3, 0.3, 0.3, 0.05, 0.05]).join(
            pieces
        )
        if (plain := plain_products(right)) is not None:
            assert plain == general_products(right, []), right
            taken += 1
    assert 100 < taken < 350
