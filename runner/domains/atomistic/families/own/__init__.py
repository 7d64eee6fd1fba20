"""Custom networks: any module from a `Graph` to atomic energies, wrapped in a `Potential`."""
