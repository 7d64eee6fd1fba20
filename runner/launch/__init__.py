"""Starts and watches the processes of a run, on one machine or under SLURM. It does not import torch."""
