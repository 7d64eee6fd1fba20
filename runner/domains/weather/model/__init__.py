"""ESFM: encoder, 3-D Swin U-Net and decoder. Parameters have the names of Aurora's checkpoints."""
