"""The task that trains and evaluates a model of atoms, with its set-up, losses, metrics and logs."""
