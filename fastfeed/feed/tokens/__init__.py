"""Serves language-model data: rows, streams of ids, documents and packs."""
