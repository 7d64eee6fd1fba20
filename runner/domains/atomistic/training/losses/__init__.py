"""Losses, each a list of terms."""
