"""Builds small VTK data sets, and writes them with VTK's own writers."""

import json

import numpy as np
from vtkmodules import vtkCommonDataModel as model
from vtkmodules import vtkIOXML
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.util.vtkAlgorithm import VTKPythonAlgorithmBase
from vtkmodules.vtkCommonCore import vtkPoints
from vtkmodules.vtkCommonExecutionModel import vtkStreamingDemandDrivenPipeline as Pipeline
from vtkmodules.vtkIOExodus import vtkExodusIIWriter
from vtkmodules.vtkIOHDF import vtkHDFWriter
from vtkmodules.vtkIOLegacy import vtkDataSetWriter
from vtkmodules.vtkIOXdmf2 import vtkXdmfWriter

TRIANGLE, STRIP, POLYGON, QUAD, TETRA, QUADRATIC_TRIANGLE, QUADRATIC_QUAD = 5, 6, 7, 9, 10, 22, 23


def array(values, name=None):
    made = numpy_to_vtk(np.ascontiguousarray(values), deep=True)
    made.SetName(name)
    return made


def filled(data, points=None, point_data=None, cell_data=None, field_data=None):
    if points is not None:
        data.SetPoints(vtkPoints())
        data.GetPoints().SetData(array(np.asarray(points, float), "Points"))
    for location, arrays in enumerate((point_data, cell_data, field_data)):
        for name, values in (arrays or {}).items():
            data.GetAttributesAsFieldData(location).AddArray(array(values, name))
    return data


def mesh(points, kind, cells, *, polydata=False, **arrays):
    """An unstructured grid, or PolyData, with cells of one kind."""
    data = model.vtkPolyData() if polydata else model.vtkUnstructuredGrid()
    data.AllocateEstimate(len(cells), 4)
    for cell in cells:
        data.InsertNextCell(kind, len(cell), [int(node) for node in cell])
    return filled(data, points, **arrays)


def grid(kind, x, y, z, **arrays):
    """A grid of the kind `vti`, `vtr` or `vts`, with the given coordinates along its axes."""
    data = {"vti": model.vtkImageData, "vtr": model.vtkRectilinearGrid, "vts": model.vtkStructuredGrid}[
        kind
    ]()
    data.SetDimensions(len(x), len(y), len(z))
    if kind == "vti":
        data.SetOrigin(x[0], y[0], z[0])
        data.SetSpacing([ticks[1] - ticks[0] if len(ticks) > 1 else 1 for ticks in (x, y, z)])
    for axis, ticks in zip("XYZ", (x, y, z), strict=True) if kind == "vtr" else ():
        getattr(data, f"Set{axis}Coordinates")(array(np.asarray(ticks, float)))
    return filled(data, grid_points(x, y, z) if kind == "vts" else None, **arrays)


def grid_points(x, y, z):
    """The points of a grid in VTK's order, in which x runs fastest."""
    return np.array([(a, b, c) for c in z for b in y for a in x], float)


def blocks(**children):
    data = model.vtkMultiBlockDataSet()
    for index, (name, child) in enumerate(children.items()):
        data.SetBlock(index, child)
        data.GetMetaData(index).Set(data.NAME(), name)
    return data


def _writer(path, data):
    others = {
        ".vtk": vtkDataSetWriter,
        ".vtkhdf": vtkHDFWriter,
        ".xdmf": vtkXdmfWriter,
        ".e": vtkExodusIIWriter,
    }
    name = (
        "MultiBlockData"
        if path.suffix == ".vtm"
        else data.GetClassName()[3:].replace("MultiBlockDataSet", "")
    )
    writer = (others.get(path.suffix) or getattr(vtkIOXML, f"vtkXML{name}Writer"))()
    path.parent.mkdir(parents=True, exist_ok=True)
    writer.SetFileName(str(path))
    return writer


def write(path, data, *calls):
    """Writes a data set in the format of the path's suffix. `calls` name methods that set up the writer."""
    writer = _writer(path, data)
    writer.SetInputDataObject(data)
    for call in calls:
        name, *arguments = call.split()
        getattr(writer, name)(*map(int, arguments))
    writer.Write()
    return path


def write_steps(path, frames):
    """Writes data sets, which are given by their time, into one file of XDMF, Exodus or VTKHDF."""
    times, first = list(frames), next(iter(frames.values()))
    for time, data in frames.items() if path.suffix == ".e" else ():  # Without one, the writer complains.
        filled(data, field_data={"energy": [time]})

    class Source(VTKPythonAlgorithmBase):
        def RequestInformation(self, request, inputs, outputs):
            outputs.GetInformationObject(0).Set(Pipeline.TIME_STEPS(), times, len(times))
            outputs.GetInformationObject(0).Set(Pipeline.TIME_RANGE(), [times[0], times[-1]], 2)
            return 1

        def RequestData(self, request, inputs, outputs):
            time = outputs.GetInformationObject(0).Get(Pipeline.UPDATE_TIME_STEP())
            output = model.vtkDataObject.GetData(outputs)
            output.DeepCopy(frames[time])
            output.GetInformation().Set(output.DATA_TIME_STEP(), time)
            return 1

    source, writer = Source(nInputPorts=0, outputType=first.GetClassName()), _writer(path, first)
    writer.SetInputConnection(source.GetOutputPort())
    writer.SetWriteAllTimeSteps(True)
    writer.Write()
    return path


def write_index(path, entries):
    """Writes a `.pvd` or a `.series` from entries of a time, a file's name and, optionally, a part."""
    if path.suffix == ".series":
        files = [{"name": name, "time": time} for time, name in entries]
        path.write_text(json.dumps({"file-series-version": "1.0", "files": files}))
        return path
    rows = [
        f'<DataSet timestep="{time}" file="{name}"' + (f' part="{part[0]}"/>' if part else "/>")
        for time, name, *part in entries
    ]
    path.write_text(f'<VTKFile type="Collection"><Collection>{"".join(rows)}</Collection></VTKFile>', "utf-8")
    return path


def write_pieces(path, pieces):
    """Writes each piece as a `.vtu`, and the `.pvtu` that lists them."""
    text = ""
    for tag, data in (("PPointData", pieces[0].GetPointData()), ("PCellData", pieces[0].GetCellData())):
        arrays = [data.GetArray(index) for index in range(data.GetNumberOfArrays())]
        types = ["Float64" if each.GetDataTypeSize() == 8 else "UInt8" for each in arrays]
        rows = [f'<PDataArray type="{t}" Name="{a.GetName()}"/>' for a, t in zip(arrays, types, strict=True)]
        text += f"<{tag}>{''.join(rows)}</{tag}>"
    text += '<PPoints><PDataArray type="Float64" NumberOfComponents="3"/></PPoints>'
    for number, piece in enumerate(pieces):
        name = write(path.with_name(f"{path.stem}_{number}.vtu"), piece).name
        text += f'<Piece Source="{name}"/>'
    path.write_text(
        f'<VTKFile type="PUnstructuredGrid"><PUnstructuredGrid>{text}</PUnstructuredGrid></VTKFile>'
    )
    return path
