"""Maximize an objective, given its value and derivatives."""
