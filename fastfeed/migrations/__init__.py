"""Open what earlier releases stored. No other package knows an older format.

Each function takes a stored value of any version, and returns today's. docs/formats.md describes those.
"""
