"""Whatever is written in a format comes back from its reader."""

import csv
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.domains.atomistic import Atoms
from runner.domains.atomistic.data.extxyz import format_frame
from runner.domains.atomistic.data.frames import Field, Frame, FrameEntries, FrameReader
from runner.domains.weather import StationData
from tests.domains.atomistic.harness import NAMES, random_frame, write_system

READER = FrameReader(NAMES, [Field("energy", False, 1), Field("force", True, 3)], np.ones(len(NAMES), bool))
SHAPES = st.lists(st.tuples(st.integers(1, 9), st.tuples(*[st.booleans()] * 3)), min_size=1, max_size=4)


@contextmanager
def odd_folder():
    with tempfile.TemporaryDirectory(prefix="a b=c,é#[1] ") as name:
        yield Path(name)


def assert_read_back(path, stored):
    source = Atoms(train=str(path)).train
    for frame, written in zip(map(READER.read, source.read(range(len(source)))), stored, strict=True):
        assert (frame.types.tolist(), frame.periodic) == (written.types.tolist(), written.periodic)
        read = frame.arrays | {"coord": frame.coord} | ({"box": frame.box} if any(frame.periodic) else {})
        for name in {"coord", "energy", "force", *read}:
            assert read[name].ravel().tolist() == written.arrays[name].ravel().tolist()


@given(SHAPES, st.sampled_from(["\n", "\r\n", "  \n"]), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_extended_xyz(shapes, line_end, encoding):
    stored, text = [random_frame(seed, *shape) for seed, shape in enumerate(shapes)], ""
    for types, periodic, arrays in stored:
        frame = Frame(location="", types=types, coord=arrays["coord"], box=arrays["box"], periodic=periodic)
        text += format_frame(
            frame, NAMES, FrameEntries({"energy": arrays["energy"]}, {"forces": arrays["force"]})
        )
    with odd_folder() as folder:
        (folder / "frames.XYZ").write_bytes(text.replace("\n", line_end).encode(encoding))
        assert_read_back(folder / "frames.XYZ", stored)


@settings(max_examples=25)
@given(SHAPES)
def test_deepmd_folders(shapes):
    stored = [random_frame(seed, size, flags[:1] * 3) for seed, (size, flags) in enumerate(shapes)]
    with odd_folder() as folder:
        for number, frame in enumerate(stored):
            write_system(folder / str(number), [frame])
        assert_read_back(folder, stored)


@settings(max_examples=25)
@given(
    st.lists(
        st.text('abé ,;"=$/', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=4, unique=True
    ),
    st.sampled_from(",;\t"),
    st.randoms(use_true_random=False),
)
def test_station_tables_in_any_order(names, delimiter, random):
    values = {(name, hour): random.randrange(-400, 400) / 8 for name in names for hour in (0, 6, 12)}
    rows = [(n, f"2013-01-01T{hour:02}:00", names.index(n), 0, value) for (n, hour), value in values.items()]
    columns, header = random.sample(range(5), 5), ("station", "time", "lat", "lon", "temp")
    with odd_folder() as folder:
        with (folder / "reports.csv").open("w", encoding="utf-8", newline="") as file:
            table = [header, *random.sample(rows, len(rows))]
            csv.writer(file, delimiter=delimiter).writerows([row[c] for c in columns] for row in table)
        series = StationData(path=str(folder), surf_vars=["temp"], train_window=["2013-01-01"] * 2).series
    read = {
        (name, 6 * step): value
        for step, time in enumerate(series.times)
        for name, value in zip(series.station_names, series.grid.unpack(series.state(time))[0], strict=True)
    }
    assert read == values
