"""Holds the training loop and its parts. Start with `loop.py`.

The engine knows domains, models and optimizers only through `runner.contracts`.
"""
