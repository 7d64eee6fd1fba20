"""What DeePMD-kit's models share: neighbour slots, the environment matrix, fine-tuning and its files."""
