"""Frames of atoms, from files or generated."""
