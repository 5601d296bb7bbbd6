"""Serves tables: tuples, dicts of columns, windows of time series, and what a collator makes."""
