"""DeePMD-kit's se_e2_a, with an embedding table that speeds up its training."""
