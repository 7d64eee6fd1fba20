"""LAMMPS's dumps and data files, whose types are numbers."""

import gzip

import ase
import ase.io
import numpy as np
import pytest

from runner.contracts import InputError
from runner.domains.atomistic import Atoms
from runner.domains.atomistic.data.frames import Field, FrameReader
from runner.store.upgrade import upgraded
from tests.domains.atomistic import harness

CELL = np.array([[9.0, 0, 0], [2.0, 8.0, 0], [-1.0, 0.5, 7.0]])
BOUNDS = "xy xz yz pp pp ff\n-1 11 2\n0 8.5 -1\n0 7 0.5"
SCALED = np.array([[0.1, 0.2, 0.3], [0.3, 0.25, 0.3], [1.2, 0.5, 0.4]])
FORCES = np.arange(9.0).reshape(3, 3)
COLUMNS = {
    "id": [1, 2, 3],
    "type": [1, 2, 1],
    "element": ["Pd", "H", "Pd"],
    "mass": [106.42, 1.008, 106.42],
    **dict(zip(("fx", "fy", "fz"), FORCES.T, strict=True)),
    **{f"{axis}{kind}": (SCALED @ CELL)[:, k] for k, axis in enumerate("xyz") for kind in ("", "u")},
    **{f"{axis}{kind}": SCALED[:, k] for k, axis in enumerate("xyz") for kind in ("s", "su")},
}


def dump(columns="id type x y z", **changed):
    """One frame, whose atoms are not in the order of their ids."""
    values = COLUMNS | changed
    rows = [" ".join(str(values[name][atom]) for name in columns.split()) for atom in (1, 2, 0)]
    head = f"ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n3\nITEM: BOX BOUNDS {BOUNDS}\nITEM: ATOMS {columns}"
    return "\n".join([head, *rows, ""])


@pytest.fixture
def read(tmp_path):
    def read(content, type_map=("Pd", "H"), name="md.lammpstrj", **options):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        source = Atoms(train=str(path), **options).train
        labels = [Field("energy", False, 1), Field("force", True, 3)]
        reader = FrameReader(type_map, labels, np.ones(len(type_map), bool))
        frames = [reader.read(sample) for sample in source.read(range(len(source)))]
        assert all([type_map[t] for t in frame.types] == COLUMNS["element"] for frame in frames)
        for frame in frames:
            np.testing.assert_allclose(frame.coord, SCALED @ CELL, atol=1e-12)
            np.testing.assert_allclose(frame.box, CELL, atol=1e-12)
        return frames

    return read


@pytest.mark.parametrize("coordinates", ["x y z", "xs ys zs", "xu yu zu", "xsu ysu zsu"])
def test_type_numbers_follow_the_type_map_and_forces_come_without_an_energy(read, coordinates):
    first, second = read(dump(f"type id {coordinates} fx fy fz") + dump(f"id type {coordinates}"))
    assert first.periodic == (True, True, False) and first.arrays.keys() == {"force"} and not second.arrays
    np.testing.assert_allclose(first.arrays["force"], FORCES)


def test_the_assumed_order_of_types_is_named_once(read, caplog):
    read(2 * dump())
    assert caplog.text.count("1 as Pd, 2 as H") == 1


def test_any_name_compression_and_line_ending(read):
    assert len(read(gzip.compress(2 * dump().encode()), name="dump.1000.gz")) == 2
    assert len(read(2 * f"ITEM: TIME\n0.5\n{dump()}".replace("\n", "\r\n"), name="traj")) == 2


def test_elements_masses_and_the_option_come_before_the_type_map(read):
    others = ("O", "H", "Pd")
    read(dump("id element x y z"), others)
    read(dump("id type element x y z"), others)
    read(dump("id type mass x y z"), others)
    read(dump(), others, lammps_types=["Pd", "H"])
    read(dump("id type element x y z", element="CCC"), others, lammps_types=["Pd", "H"])
    read(dump("id type mass x y z", mass=[1.0] * 3))


def test_units_are_declared_or_given(read):
    text = dump("id type x y z fx fy fz")
    for frames in (read(f"ITEM: UNITS\nreal\n{text}", energy_unit="Ry"), read(text, energy_unit="kcal/mol")):
        np.testing.assert_allclose(frames[0].arrays["force"], FORCES * 0.0433641, rtol=1e-5)


@pytest.mark.parametrize("style", ["plain", "masses", "labels"])
def test_data_files(read, tmp_path, style):
    atoms = ase.Atoms(COLUMNS["element"], SCALED @ CELL, cell=CELL, pbc=True)
    ase.io.write(tmp_path / "a", atoms, "lammps-data", specorder=["Pd", "H"], masses=style == "masses")
    text = (tmp_path / "a").read_text()
    if style == "labels":
        text = text.replace("Atoms #", "Atom Type Labels\n\n1 Pd\n2 H\n\nAtoms #")
    read(text, ("Pd", "H") if style == "plain" else ("H", "O", "Pd"), name="in.data")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (dump(), {"type_map": ("H", "He", "Pd")}, r"1 to 2, and the model has 3 types.*data\.lammps_types"),
        (dump(), {"lammps_types": ["Pd"]}, "has the type 2"),
        (dump("id type element x y z", element="CCC"), {}, "all its types are called C"),
        (dump("id type mass x y z", mass=[106.42, 3.016, 106.42]), {}, "mass 3.016 of type 2"),
        (dump("id x y z"), {}, "no column type or element"),
        (dump() + dump().rsplit("\n", 2)[0], {}, "frame 1: it does not list as many atoms"),
    ],
)
def test_a_guess_is_refused(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_training_needs_to_be_told_the_elements(tmp_path):
    (path := tmp_path / "md.dump").write_text(dump("id type x y z fx fy fz"))
    with pytest.raises(InputError, match=r"md\.dump: has type numbers, and no elements"):
        harness.build(Atoms(train=str(path)).train)
    told = Atoms(train=str(path), lammps_types=["Pd", "H"]).train
    assert harness.build(told).model.type_map == ["Pd", "H"]
    assert told.fingerprint() != Atoms(train=str(path), lammps_types=["H", "Pd"]).train.fingerprint()


def test_a_run_of_format_1_reads_its_own_dump_as_before_but_predicts_none_so(tmp_path):
    old, new = tmp_path / "old.dump", tmp_path / "new.dump"
    for path in (old, new):
        path.write_text(dump("id type x y z fx fy fz"))
    stored = {"_target_": "runner.domains.atomistic.Atoms", "train": str(old), "val": [str(old)]}
    options = upgraded("config", {"data": stored}, "")["data"]
    del options["_target_"]
    data = Atoms(**options)
    assert data.train.sets[0].names == ["H", "He"] and data.train.systems[0].identity == {}
    built = harness.build(data.train, val=data.val)
    with pytest.raises(InputError, match=r"old\.dump is read as when this run began"):
        built.task.write_predictions(built.model, lambda graph: graph, "", tmp_path / "out", 1)
    assert Atoms(**options | {"val": str(new)}).val.sets[0].names is None
    assert Atoms(**options | {"lammps_types": ["Pd", "H"]}).val.sets[0].names == ["Pd", "H"]
