"""A run on disk: the formats of its files, writing them, opening its model, and resuming it."""
