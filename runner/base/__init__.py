"""Holds the basics that every package may use: errors, seeds, fingerprints and signals. Imports no torch."""
