"""Measures a VTK data set: its positions, areas and normals, and the shape of its grid."""

import zlib
from typing import Any

import numpy as np

from runner.domains.pde.meshes.toolkit import arrays_of, data_at, filtered, new, to_numpy, with_arrays

_POLYGONS = {5, 7, 9}
"""VTK's numbers of the triangle, the polygon and the quadrilateral, whose points run around the edge."""


def count(geometry: Any, location: str) -> int:
    """Returns the number of points or of cells."""
    return geometry.GetNumberOfPoints() if location == "points" else geometry.GetNumberOfCells()


def unstructured(geometry: Any) -> Any:
    """Returns any data set as an unstructured grid, with its points and cells in the same order."""
    return geometry if geometry.IsA("vtkUnstructuredGrid") else filtered("FiltersCore.AppendFilter", geometry)


def grid_shape(geometry: Any) -> list[int]:
    """Returns the number of points along the three axes of a structured grid, or [] for a mesh."""
    extent = geometry.GetExtent() if hasattr(geometry, "GetExtent") else ()
    return [last - first + 1 for first, last in zip(extent[::2], extent[1::2], strict=True)]


def cell_dimensions(geometry: Any) -> set[int]:
    """Returns the dimensions that occur among the cells: 3 for volumes, 2 for faces, and so on."""
    return {
        new("CommonDataModel.GenericCell", CellType=kind).GetCellDimension() for kind in _cell_types(geometry)
    }


def _cell_types(geometry: Any) -> set[int]:
    types = new("CommonDataModel.CellTypes")
    getattr(geometry, "GetDistinctCellTypes", geometry.GetCellTypes)(types)
    return {types.GetCellType(index) for index in range(types.GetNumberOfTypes())}


def _cells(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each cell starts in the connectivity, with the end of the last, and the connectivity."""
    return to_numpy(cells.GetOffsetsArray()), to_numpy(cells.GetConnectivityArray())


def topology(geometry: Any) -> list[int]:
    """Returns numbers that are equal for equal connectivity. It refuses cells on which VTK would crash."""
    points, checksum, shape = geometry.GetNumberOfPoints(), 0, grid_shape(geometry)
    if shape and points != np.prod(shape):
        raise ValueError(f"it has {points} points for a grid of {shape}")
    getters = (
        ("GetVerts", "GetLines", "GetPolys", "GetStrips") if geometry.IsA("vtkPolyData") else ("GetCells",)
    )
    for cells in [] if shape else [getattr(geometry, getter)() for getter in getters]:
        if cells is not None and cells.GetNumberOfCells():
            offsets, nodes = _cells(cells)
            if (
                offsets[-1] != len(nodes)
                or (np.diff(offsets) < 0).any()
                or ((nodes < 0) | (nodes >= points)).any()
            ):
                raise ValueError(f"its cells refer to other points than the {points} that it has")
            checksum = zlib.crc32(nodes.astype(np.int64, copy=False).data, checksum)
    return [points, geometry.GetNumberOfCells(), checksum, *shape]


def positions(geometry: Any, location: str) -> np.ndarray:
    """Returns the points, or the centres of the cells, as (count, 3)."""
    source = geometry if location == "points" else filtered("FiltersCore.CellCenters", geometry)
    return to_numpy(source.GetPoints().GetData())


def uniform_ticks(geometry: Any) -> list[list[float]]:
    """Returns the first and last coordinate along each axis of an evenly spaced grid, or [] for any other."""
    if geometry.IsA("vtkRectilinearGrid"):
        for axis in "XYZ":
            ticks = to_numpy(getattr(geometry, f"Get{axis}Coordinates")()).astype(float)
            if np.abs(ticks - np.linspace(ticks[0], ticks[-1], len(ticks))).max() > 1e-3 * np.ptp(
                ticks
            ) / len(ticks):
                return []
    elif not (geometry.IsA("vtkImageData") and geometry.GetDirectionMatrix().IsIdentity()):
        return []
    return np.transpose([geometry.GetPoint(0), geometry.GetPoint(geometry.GetNumberOfPoints() - 1)]).tolist()


def is_flat(geometry: Any) -> bool:
    """Tells whether all points lie in one plane, up to the rounding of their coordinates."""
    points = positions(geometry, "points")
    centred = points - points.mean(0, dtype=float)
    normal = np.linalg.eigh(centred.T @ centred)[1][:, 0]
    rounding = 4 * float(np.spacing(np.abs(points).max()))
    return bool(np.abs(centred @ normal).max() <= 1e-5 * np.abs(centred).max() + rounding)


def averaged(geometry: Any, values: np.ndarray, source: str, target: str) -> np.ndarray:
    """Averages the values of each cell's points, or of each point's cells."""
    name = "PointDataToCellData" if source == "points" else "CellDataToPointData"
    given = with_arrays(geometry, {source: {"values": values.astype(np.result_type(values, np.float32))}})
    return arrays_of(data_at(filtered(f"FiltersCore.{name}", given), target))["values"]


def areas_and_normals(geometry: Any, location: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the areas, (count,), and the unit normals, (count, 3), of a mesh of 2-D cells.

    The points of a cell share its area equally. Normals follow the order of a cell's points, by the right
    hand rule. Where the area is zero, so is the normal.
    """
    mesh = faces = unstructured(geometry)
    owners = np.arange(mesh.GetNumberOfCells())
    if not _cell_types(mesh) <= _POLYGONS:
        faces = filtered(
            "FiltersGeneral.DataSetTriangleFilter", with_arrays(mesh, {"cells": {"owner": owners}})
        )
        owners = arrays_of(faces.GetCellData())["owner"]
    offsets, nodes = _cells(faces.GetCells())
    corners = positions(faces, "points").astype(float)[nodes]
    # With each face's first corner as its origin, the product across the end of a face is zero.
    corners -= corners[offsets[:-1]].repeat(np.diff(offsets), axis=0)
    vectors = np.add.reduceat(np.cross(corners, np.roll(corners, -1, axis=0)), offsets[:-1]) / 2
    columns = [
        np.bincount(owners, c, count(mesh, "cells")) for c in (np.linalg.norm(vectors, axis=1), *vectors.T)
    ]
    if location == "points":
        offsets, nodes = _cells(mesh.GetCells())
        sizes = np.diff(offsets)
        columns = [np.bincount(nodes, (c / sizes).repeat(sizes), count(mesh, "points")) for c in columns]
    normals = np.stack(columns[1:], axis=1)
    return columns[0], normals / np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-300)
