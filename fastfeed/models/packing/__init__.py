"""Packed documents stay apart, or the call is refused."""
