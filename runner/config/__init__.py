"""Declares options, checks a config as plain data, and builds objects from it. Imports no torch."""
