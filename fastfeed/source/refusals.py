"""Refusals that are right for a whole source, and that a stream passes over for one of its windows."""


class Empty(ValueError):
    """The data holds no token."""


class NothingToLearn(ValueError):
    """The data holds tokens, but none of them is a target that fits a row."""
