"""Conversations, from records and from chat exports, as documents with a loss mask."""
