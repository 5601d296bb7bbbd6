"""Keeps packed documents apart, or refuses the call."""
