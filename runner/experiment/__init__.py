"""Carries out the commands, without Hydra: trains, sweeps, reproduces, compares and exports runs."""
