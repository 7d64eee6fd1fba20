"""Writes and reads what a run keeps on disk."""
