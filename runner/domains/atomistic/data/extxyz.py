"""Reads and writes extended XYZ. A file is indexed once, and then read a frame at a time."""

import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from runner.base.stamps import cached_for_files
from runner.contracts import Arrays, InputError
from runner.domains.atomistic.data.conventions import ReadOptions
from runner.domains.atomistic.data.frames import Frame, FrameEntries
from runner.domains.atomistic.data.listed import ListedSet, read_unpacked

COMPRESSED = (".gz", ".bz2", ".xz")
ONLY_IN_XYZ = ("species", "pbc", "stress")
_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_BRACKETED = r"\{[^}]*\}|\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
# ASE's own parser takes the key after an empty value for that value, and refuses a stress of six numbers.
_ENTRY = re.compile(
    rf"({_QUOTED}|[^\s=]+)(\s*=(?:\s*({_QUOTED}|{_BRACKETED})|(\S+|\s+[^\s=]+(?![^\s=]|\s*=)))?)?"
)
_LIST = re.compile(
    r"(?:_JSON)?[-+.,\s\[\]\deEdDTF]+|(?:[\s,\[\]]|true|false|nan|inf|[-+.\de])+", re.IGNORECASE
)


def parse_keys(line: str) -> Arrays:
    """Parses a frame's comment line. A list comes as its words, and a text as one. A bare key is left out."""
    keys = {}
    for key, has_value, enclosed, plain in _ENTRY.findall(line):
        if has_value:
            text = re.sub(r"\\(.)", r"\1", enclosed[1:-1]) if enclosed else plain.strip()
            words = re.sub(r"_JSON|[\[\],]", " ", text).split() if _LIST.fullmatch(text) else []
            keys[key.strip("\"'")] = np.array(words or [text], dtype=object)
    return keys


class XyzSet(ListedSet):
    """All frames of one XYZ file. A compressed file is held in memory, as its text."""

    def __init__(self, path: Path, reading: ReadOptions) -> None:
        super().__init__(str(path), reading)
        self._content = read_unpacked(path) if path.suffix.lower() in COMPRESSED else None
        index = cached_for_files(["xyz frames", vars(reading)], [path], self._index)
        self.offsets = np.array(index["offsets"])
        self.adopt(index)

    def _open(self) -> BinaryIO:
        return Path(self.path).open("rb") if self._content is None else io.BytesIO(self._content)

    def _index(self) -> dict[str, Any]:
        """Returns the file's catalogue, with the offset of each frame in bytes."""
        offsets: list[int] = []

        def frames(file: BinaryIO) -> Iterator[FrameEntries]:
            while line := file.readline():
                if line.strip():
                    offsets.append(file.seek(file.tell() - len(line)))
                    yield self._next(file, len(offsets) - 1)

        with self._open() as file:
            return self.catalogue(frames(file)) | {"offsets": offsets}

    def stored(self, index: int) -> FrameEntries:
        with self._open() as file:
            file.seek(self.offsets[index])
            return self._next(file, index)

    def _next(self, file: BinaryIO, index: int) -> FrameEntries:
        """Reads the frame that starts at the file's position. `index` is its number, for messages."""
        try:
            count = file.readline().decode("utf-8-sig").strip()
            if not count.isdecimal() or not 0 < int(count) < 2**31:
                raise ValueError(f"expected the number of atoms, found {count[:40]!r}")
            lines = [line.decode() for line in itertools.islice(file, int(count) + 1)]
            if len(lines) <= int(count):
                raise ValueError(f"the file ends before its {count} atoms")
            keys = parse_keys(lines[0])
            declared = [values[0] for key, values in keys.items() if key.lower() == "properties"]
            return FrameEntries(keys, _columns(declared[0] if declared else "species:S:1:pos:R:3", lines[1:]))
        except ValueError as error:
            raise InputError(f"{self.path}, frame {index}: not extended XYZ: {error}.") from None


def _columns(properties: str, lines: Sequence[str]) -> Arrays:
    """Splits the atoms' lines into the (atoms, width) words of each declared property."""
    parts, rows = properties.split(":"), [line.split() for line in lines]
    widths = [int(width) for width in parts[2::3]]
    for atom, row in enumerate(rows):
        if len(row) != sum(widths):
            raise ValueError(f"atom {atom} has {len(row)} columns, but Properties declares {sum(widths)}")
    blocks = np.split(np.array(rows, dtype=object), np.cumsum(widths)[:-1], axis=1)
    return dict(zip(parts[::3], blocks, strict=True))


def format_frame(frame: Frame, type_map: Sequence[str], content: FrameEntries) -> str:
    """Returns one frame as text. Its numbers lose no digit."""
    columns = {"species": np.array(type_map)[frame.types, None], "pos": frame.coord} | content.columns
    words = {name: _words(values).reshape(len(frame.types), -1) for name, values in columns.items()}
    words = {name: np.vectorize(lambda word: "_".join(word.split()) or "_")(w) for name, w in words.items()}
    declared = ":".join(f"{name}:{_letter(name, block)}:{block.shape[1]}" for name, block in words.items())
    keys: dict[str, Any] = {"Lattice": frame.box} if any(frame.periodic) else {}
    keys |= {"Properties": declared, **content.keys, "pbc": frame.periodic}
    line = " ".join(f"{_quoted(key)}={_quoted(' '.join(_words(values)))}" for key, values in keys.items())
    return "\n".join([str(len(frame.types)), line, *map(" ".join, np.hstack(list(words.values()))), ""])


def _words(values: Any) -> np.ndarray:
    listed = np.ravel(values).tolist()
    return np.array(["FT"[each] if isinstance(each, bool) else str(each) for each in listed], dtype=str)


def _letter(name: str, words: np.ndarray) -> str:
    """Returns the letter that declares a column's type in `Properties`."""
    patterns = {
        "I": r"[-+]?\d+",
        "R": r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|-?inf",
        "L": "T|F|True|False",
    }
    fitting = (letter for letter, each in patterns.items() if all(re.fullmatch(each, w) for w in words.flat))
    return "S" if name == "species" else next(fitting, "S")


def _quoted(text: str) -> str:
    escaped = re.sub(r'(["\\])', r"\\\1", " ".join(text.splitlines()))
    return text if re.fullmatch(r"[\w.:+/-]+", text) else f'"{escaped}"'
