"""Reads and writes the meshes of solvers with VTK, which is imported only once a mesh is opened."""

from runner.domains.pde.meshes.formats import SUFFIXES, is_mesh
from runner.domains.pde.meshes.mesh_files import open_meshes
from runner.domains.pde.meshes.series import write_collection

__all__ = ["SUFFIXES", "is_mesh", "open_meshes", "write_collection"]
