"""Converts DeePMD-kit's inputs and checkpoints. Each family converts its own model, in `from_deepmd`."""
