"""The losses for atoms. Each is a list of terms."""
