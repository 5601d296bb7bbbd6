"""Read text from files and records, and turn it into tokens."""
