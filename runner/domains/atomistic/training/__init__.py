"""The task that trains and scores a model of atoms, with its set-up, losses, metrics and logs."""
