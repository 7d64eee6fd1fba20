"""The published models of the sevenn package, as a custom network."""
