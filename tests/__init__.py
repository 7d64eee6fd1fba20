"""A regular package, so that one of this name in site-packages, as mace-torch ships, cannot hide it."""
