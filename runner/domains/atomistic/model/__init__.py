"""The networks: descriptors, heads, and the model that joins and differentiates them."""
