"""Writes DeePMD-kit's `.dp` file: HDF5, whose attribute `json` describes the model and names its arrays."""

import io
import json
import shlex
from pathlib import Path
from typing import Any

import h5py
from torch import Tensor

from runner.contracts import InputError


def export(model: Any, model_file: bytes, path: Path, options: object) -> tuple[bytes, str]:
    """Returns the file's content, and the command that converts it for DeePMD-kit's PyTorch backend."""
    document, warning = model.family.to_deepmd(model)
    if path.suffix != ".dp":
        raise InputError(
            f"output={path}: DeePMD-kit recognises this format by the suffix .dp. Give a name that ends so."
        )
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:

        def store(array: Tensor) -> str:
            name = f"/variable_{len(file):04d}"
            file[name] = array.detach().numpy()
            return name

        file.attrs["json"] = json.dumps(document, default=store)
    paths = shlex.join([str(path), str(path.with_suffix(".pth"))])
    return buffer.getvalue(), f"{warning}dp convert-backend {paths}"
