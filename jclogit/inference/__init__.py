"""What is asked of a finished fit: tests, intervals, effects, predictions and diagnostics."""
