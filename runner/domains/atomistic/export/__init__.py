"""Trained models in the formats of the programs that run them."""
