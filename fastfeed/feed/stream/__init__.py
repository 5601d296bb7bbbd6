"""Serves data that is never loaded whole, one window at a time.

A worker thread opens the source (source.py), and cuts, tokenizes and packs its items (cuts.py, windows.py).
The training loop's thread uploads each window, and deals its rows into steps (steps.py).
"""
