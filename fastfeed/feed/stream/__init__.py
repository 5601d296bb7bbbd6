"""Serves data that is never loaded whole, one window at a time.

A worker thread opens the source (source.py), cuts its items into windows (cutting.py, items.py), and tokenizes and
packs each one (window.py). The training loop's thread uploads a window, and deals its rows into steps (steps.py).
"""
