"""Reads frames of atoms from files, or generates them. `finding.py` lists the file formats."""

from runner.domains.atomistic.data.frames import (
    HESSIAN,
    WEIGHTS,
    Field,
    Frame,
    FrameEntries,
    FrameReader,
    FrameSet,
    MemorySet,
    Sample,
    StoredFrame,
)
from runner.domains.atomistic.data.source import FrameSource

__all__ = [
    "HESSIAN",
    "WEIGHTS",
    "Field",
    "Frame",
    "FrameEntries",
    "FrameReader",
    "FrameSet",
    "FrameSource",
    "MemorySet",
    "Sample",
    "StoredFrame",
]
