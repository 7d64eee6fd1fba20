"""The time of a step on small meshes, beside one on large meshes from which as many points are drawn.

Both are `.vtu` files, compressed as VTK writes them by default. The runs take turns, on one thread.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import mean, median

import numpy as np
from measure import print_header, print_row, runner, training_rows
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkCommonDataModel import vtkImageData
from vtkmodules.vtkFiltersCore import vtkAppendFilter
from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridWriter

MESHES, BATCH, DRAWN = 5, 2, 10_000


def write_meshes(folder, shape):
    """Writes blocks of hexahedra with a load and three stresses at `shape` points."""
    folder.mkdir()
    for number in range(MESHES):
        block, random = vtkImageData(), np.random.default_rng(number)
        block.SetDimensions(*shape)
        for name, width in (("load", 1), ("stress", 3)):
            array = numpy_to_vtk(random.random((np.prod(shape), width), np.float32), deep=True)
            array.SetName(name)
            block.GetPointData().AddArray(array)
        unstructured, writer = vtkAppendFilter(), vtkXMLUnstructuredGridWriter()
        unstructured.AddInputData(block)
        writer.SetInputConnection(unstructured.GetOutputPort())
        writer.SetFileName(str(folder / f"part_{number}.vtu"))
        writer.Write()
    return folder


def seconds(folder, steps, *keys):
    """Returns the mean step of the first pass over the meshes, and that of the later ones."""
    keys += ("data=fields", f"data.train={folder}", "data.input_key=load", "data.target_key=stress")
    keys += (f"training.batch_size={BATCH}", "training.device=cpu", "logging.plots=false", "data.num_val=1")
    with tempfile.TemporaryDirectory() as run:
        runner(run, steps, *keys, "logging.every_steps=1")
        times = [BATCH / row["speed/samples_per_second"] for row in training_rows(run)]
    first_pass = (MESHES - 1) // BATCH
    return mean(times[:first_pass]), mean(times[first_pass:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=40)
    arguments, os.environ["OMP_NUM_THREADS"] = parser.parse_args(), "1"
    with tempfile.TemporaryDirectory() as scratch:
        small = write_meshes(Path(scratch, "small"), (25, 20, 20))
        large = write_meshes(Path(scratch, "large"), (100, 100, 100))
        print_header("Round", "10,000 points (s)", "10,000 of a million (s)", "Ratio", "First pass (s)")
        rows = []
        for number in range(arguments.rounds):
            _, whole = seconds(small, arguments.steps)
            first, drawn = seconds(large, arguments.steps, f"data.points_per_sample={DRAWN}")
            rows.append((whole, drawn, drawn / whole, first))
            print_row(number + 1, *rows[-1])
        print_row("median", *map(median, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
