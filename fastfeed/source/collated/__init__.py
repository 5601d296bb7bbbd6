"""Run a collator at load, and keep what it makes as columns.

calls.py calls it, structure.py takes its batches apart, rows.py keeps each sample's share of a tensor and learns how it
is padded, and read.py does these in turn. layout.py is the result: how to put a batch together again.
"""
