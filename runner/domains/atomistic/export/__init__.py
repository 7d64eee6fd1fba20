"""Hands trained models to the programs that run them: ASE, LAMMPS and DeePMD-kit."""
