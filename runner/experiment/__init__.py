"""What the commands do, without Hydra: launch jobs, and sweep, reproduce, compare or export runs."""
