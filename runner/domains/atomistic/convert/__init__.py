"""A DeePMD-kit input as an experiment config, with a list of all that could not be carried over."""
