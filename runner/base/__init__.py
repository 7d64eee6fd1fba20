"""What every layer may use: errors, options, keys and statistics. Nothing here imports torch."""
