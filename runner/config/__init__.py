"""A config as plain data: how options are declared, checked and built into objects. Imports no torch."""
