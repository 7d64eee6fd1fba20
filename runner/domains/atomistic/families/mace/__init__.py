"""The model of the mace-torch package, as a custom network."""
