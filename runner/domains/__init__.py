"""One package for each field of science. Configs name them by `_target_`; no code imports them."""
