"""Run a collator at load, and keep what it makes as columns. read.py holds the steps."""
