"""Strata in batches of a few shapes, and functions mapped over them, wherever they live."""
