"""Text and a table in, columns out. Nothing else in the package imports formulaic."""
