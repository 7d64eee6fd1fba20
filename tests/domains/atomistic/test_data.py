"""Every format gives the same frames, and every mistake is named."""

import codecs
import itertools

import ase.io
import h5py
import numpy as np
import pytest
import torch
from ase.calculators.singlepoint import SinglePointCalculator
from ase.stress import voigt_6_to_full_3x3_stress
from hypothesis import given
from hypothesis import strategies as st

from runner.base.errors import InputError
from runner.domains import atomistic
from runner.domains.atomistic.data.frames import Field, FrameReader
from runner.domains.atomistic.graph.neighbours import NeighbourFinder
from runner.domains.atomistic.graph.rules import GraphRules
from runner.domains.atomistic.options import SeAOptions
from tests.domains.atomistic.harness import (
    NAMES,
    TINY,
    TINY_RUN,
    build,
    random_frame,
    source_of,
    write_system,
)
from tests.support import runs
from tests.support.folders import real_data

FIELDS = [Field("energy", False, 1), Field("force", True, 3), Field("virial", False, 9)]


def system_frames(count=3, **labels):
    frames = [random_frame(seed, **labels) for seed in range(count)]
    for frame in frames:
        frame.types[:] = frames[0].types
        frame.arrays["virial"] = np.diag([1.0, 2.0, 3.0]) + 0.5
    return frames


def read_all(source, fields=FIELDS):
    reader = FrameReader(NAMES, fields, np.ones(3, dtype=bool))
    return [reader.read(sample) for sample in source.read(range(len(source)))]


def load(path, **options):
    return atomistic.Atoms(train=str(path), **options).train


def assert_same(actual, expected, tolerance=1e-6):
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.types.tolist(), ours.periodic) == (theirs.types.tolist(), theirs.periodic)
        ours, theirs = ({"coord": f.coord, "box": f.box, **f.arrays} for f in (ours, theirs))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def write_xyz(path, frames):
    images = []
    for frame in frames:
        arrays = frame.arrays
        atoms = ase.Atoms(list(np.array(NAMES)[frame.types]), arrays["coord"], cell=arrays["box"], pbc=True)
        stress = -arrays["virial"] / atoms.get_volume()
        atoms.calc = SinglePointCalculator(
            atoms, energy=arrays["energy"].item(), forces=arrays["force"], stress=stress
        )
        images.append(atoms)
    ase.io.write(path, images, format="extxyz")
    return path


@pytest.fixture
def folder(tmp_path):
    return write_system(tmp_path / "system", system_frames())


@pytest.fixture
def expected():
    return read_all(source_of(system_frames()))


def test_folder_hdf5_and_xyz_agree(folder, expected, tmp_path):
    with h5py.File(tmp_path / "all.hdf5", "w", userblock_size=512) as file:
        for group, compression in (("a", "gzip"), ("b/c", None)):
            file[f"{group}/type.raw"] = system_frames()[0].types
            file[f"{group}/type_map.raw"] = np.array(NAMES, dtype="S")
            for path in folder.glob("set.000/*"):
                values = np.load(path).astype(">f8")
                file.create_dataset(f"{group}/set.000/{path.name}", data=values, compression=compression)
    for path in (folder, f"{tmp_path}/all.hdf5#/b/c", write_xyz(tmp_path / "frames.xyz", system_frames())):
        assert_same(read_all(load(path)), expected)
    assert_same(read_all(load(tmp_path / "all.hdf5")), expected * 2)


def test_arrays_are_shaped_by_their_size(folder, expected):
    forces = np.load(folder / "set.000/force.npy")
    for stored in (forces.reshape(1, -1), forces.reshape(-1, 3), np.asfortranarray(forces)):
        np.save(folder / "set.000/force.npy", stored)
        assert_same(read_all(load(folder)), expected)


def test_text_as_windows_saves_it(folder, expected, tmp_path):
    xyz = write_xyz(tmp_path / "FRAMES.XYZ", system_frames())
    xyz.write_text(xyz.read_text().replace("Lattice", "lattice").replace("energy", "Energy"))
    for path in (folder / "type.raw", folder / "type_map.raw", xyz):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b" \r\n") + b"\r\n\r\n")
    assert_same(read_all(load(folder)), expected)
    assert_same(read_all(load(xyz)), expected)


def test_labels_under_other_names(expected, tmp_path):
    xyz = write_xyz(tmp_path / "frames.xyz", system_frames())
    xyz.write_text(
        xyz.read_text().replace("forces", "REF_forces").replace("energy=", "energy=0.0 REF_energy=")
    )
    with pytest.raises(InputError, match=r"no 'force'.*REF_forces.*data\.stored_as"):
        build(load(xyz, conventions=False))
    assert_same(read_all(load(xyz, stored_as={"energy": "REF_energy", "force": "REF_forces"})), expected)


@pytest.mark.parametrize("key", ["forces", "Forces"])
def test_stored_as_takes_the_spellings_of_xyz(folder, expected, key):
    np.save(folder / "set.000/dft.npy", np.load(folder / "set.000/force.npy"))
    edit(folder, "force", np.zeros_like)
    assert_same(read_all(load(folder, stored_as={key: "dft"})), expected)


@pytest.mark.parametrize(
    ("stored_as", "message"),
    [
        ({"enrgy": "dft"}, r"data\.stored_as\.enrgy=dft.*Did you mean 'energy'"),
        ({"virial": "dtf"}, r"data\.stored_as\.virial=dtf: no file.*Did you mean 'dft'"),
        ({"stress": "dft"}, r"data\.stored_as\.stress=dft.*XYZ"),
        ({"force": "force", "forces": "dft"}, r"data\.stored_as\.forces=dft.*already"),
        ({"energy": "dft", "fparam": "dft"}, r"data\.stored_as\.fparam=dft.*already"),
    ],
)
def test_stored_as_refuses_what_would_have_no_effect(tmp_path, stored_as, message):
    folder = write_system(tmp_path / "system", system_frames(dft=1))
    with pytest.raises(InputError, match=message):
        build(load(folder, stored_as=stored_as))


def test_stored_as_may_name_the_property_and_an_array_of_one_split(folder, tmp_path):
    other = write_system(tmp_path / "other", system_frames(dft=2))
    assert load(folder, val=str(other), stored_as={"virial": "dft"})
    built = build(load(other, stored_as={"gap": "dft"}), atomistic.PropertyLoss())
    assert built.recipe["fitting"]["property_name"] == "gap"


@pytest.mark.parametrize(("key", "rival"), [("stress", "virial"), ("virial", "stress")])
def test_a_named_stress_or_virial_hides_the_other(tmp_path, key, rival):
    header = f'Lattice="2 0 0 0 2 0 0 0 2" {rival}="{"5 " * 9}"'
    (tmp_path / "a.xyz").write_text(f'1\n{header} dft="{"1 " * 9}"\nO 0 0 0\n1\n{header}\nO 0 0 0\n')
    labelled, unlabelled = read_all(load(tmp_path / "a.xyz", stored_as={key: "dft"}))
    np.testing.assert_allclose(labelled.arrays["virial"], -8 if key == "stress" else 1)
    assert "virial" not in unlabelled.arrays


def test_a_stress_of_six_numbers_is_in_voigt_order(tmp_path):
    path, stored_as = tmp_path / "a.xyz", {"stress": "REF_stress"}
    text = '1\nLattice="2 0 0 0 2 0 0 0 2" REF_stress="1 2 3 4 5 6"\nO 0 0 0\n'
    path.write_text(text)
    (frame,) = read_all(load(path, stored_as=stored_as))
    np.testing.assert_allclose(
        frame.arrays["virial"].reshape(3, 3), -8 * voigt_6_to_full_3x3_stress(range(1, 7))
    )
    path.write_text(text.replace(" 6", ""))
    with pytest.raises(InputError, match=r"frame 0.*stress has 5 numbers, not 9 or 6"):
        read_all(load(path, stored_as=stored_as))


def test_padding_atoms_vanish(tmp_path):
    frames = system_frames(hessian=(21, 21))
    for index, frame in enumerate(frames):
        frame.arrays["real_atom_types"] = np.where(np.arange(7) < index, -1, frame.types)
        frame.arrays["coord"][:index] = np.nan
    source = load(write_system(tmp_path / "mixed", frames))
    assert source.sizes().tolist() == [7, 6, 5]
    last = read_all(source, [Field("hessian", False, 0), *FIELDS])[2]
    np.testing.assert_array_equal(last.arrays["force"], frames[2].arrays["force"][2:])
    np.testing.assert_array_equal(last.arrays["hessian"].ravel(), frames[2].arrays["hessian"][6:, 6:].ravel())


def test_atomic_labels_of_selected_types_only(tmp_path):
    source = load(write_system(tmp_path / "old", frames := system_frames(atomic_dipole=(3, 3))))
    built = build(source, atomistic.TensorLoss(), TINY | {"atom_exclude_types": ["H", "C"]})
    batch = built.collate(source.read([1]))
    np.testing.assert_array_equal(
        batch.labels["atom_dipole"][batch.rows["local"]], frames[1].arrays["atomic_dipole"]
    )
    with pytest.raises(InputError, match=r"atomic_dipole\.npy, frame 0.*atom_exclude_types"):
        build(source, atomistic.TensorLoss())


def test_system_weights(tmp_path):
    write_system(tmp_path / "a", system_frames(1))
    write_system(tmp_path / "b", system_frames(3))
    assert load(tmp_path).sampling_weights() is None
    np.testing.assert_allclose(
        load(tmp_path, auto_prob="prob_uniform").sampling_weights(), [1 / 2, *[1 / 6] * 3]
    )
    np.save(tmp_path / "b/set.000/numb_copy.npy", [0, 1, 2])
    np.testing.assert_allclose(load(tmp_path, sys_probs=[0.4, -1]).sampling_weights(), [0.4, 0, 0.2, 0.4])
    with pytest.raises(InputError, match=r"data\.sys_probs.*2 systems"):
        load(tmp_path, sys_probs=[1.0])


@pytest.mark.slow
def test_held_out_systems_that_are_trained_on_warn(tmp_path_factory, tmp_path):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for name, frames in (("a", system_frames()), ("b", system_frames(6)[3:])):
            system = write_system(tmp_path / "all" / name, frames)
            file[f"{name}/type.raw"] = system_frames()[0].types
            file.update({f"{name}/set.000/{path.name}": np.load(path) for path in system.glob("set.000/*")})
    write_xyz(tmp_path / "a.xyz", system_frames())
    for link, target in (("link", "all/b"), ("link.h5", "all.h5")):
        (tmp_path / link).symlink_to(tmp_path / target)
    for train, split, held_out, overlaps in (
        ("all", "val", "all/b", True),
        ("all/b", "test", "link", True),
        ("all.h5", "val", "link.h5#/b", True),
        ("a.xyz", "test", "all/../a.xyz", True),
        ("all/a", "test", "all/b", False),
        ("all.h5#/a", "val", "all.h5#/b", False),
    ):
        keys = [f"data.train='{tmp_path}/{train}'", f"data.{split}='{tmp_path}/{held_out}'"]
        folder = tmp_path_factory.mktemp("run")
        runs.train(folder, *TINY_RUN, *keys, "training.steps=0")
        warning = f"3 of the 3 samples of data.{split} are also trained on"
        assert (warning in (folder / "run.log").read_text()) == overlaps


def test_the_fingerprint_follows_the_content_not_the_path(folder, tmp_path):
    copy = write_system(tmp_path / "elsewhere", system_frames())
    assert load(copy).fingerprint() == load(folder).fingerprint()
    (copy / "nopbc").touch()
    edit(folder, "energy", lambda values: values + 1e-9)
    assert (
        len(
            {
                load(path).fingerprint()
                for path in (copy, folder, write_system(tmp_path / "c", system_frames()))
            }
        )
        == 3
    )


def edit(folder, name, change):
    path = folder / "set.000" / f"{name}.npy"
    np.save(path, change(np.load(path)))


def put(index, value):
    def change(values):
        values[index] = value(values) if callable(value) else value
        return values

    return change


MISTAKES = {
    r"force\.npy, frame 0.*18 numbers.*needs 21": lambda f: edit(f, "force", lambda values: values[:, :18]),
    r"energy\.npy, frames 0 to 2": lambda f: edit(f, "energy", lambda values: values[:2]),
    r"coord\.npy, frame 0.*7 atoms": lambda f: edit(f, "coord", lambda values: values[:, :18]),
    r"force\.npy, frame 2.*NaN": lambda f: edit(f, "force", put((2, 5), np.nan)),
    r"box\.npy, frame 1.*singular": lambda f: edit(f, "box", put(np.s_[1, :3], lambda v: 2 * v[1, 3:6])),
    r"coord\.npy, frame 1: atoms 0 and 2 coincide": lambda f: edit(
        f, "coord", put(np.s_[1, :3], lambda v: v[1, 6:9])
    ),
    r"type_map\.raw, frame 0.*'Xx'": lambda f: (f / "type_map.raw").write_text("O H Xx"),
    r"type_map\.raw, all frames.*'Xx'": lambda f: (f / "type_map.raw").write_text("O H C Xx"),
    r"type\.raw, frame 0: type 2": lambda f: (f / "type_map.raw").write_text("O H"),
    r"type\.raw: expected integers": lambda f: (f / "type.raw").write_text("0,1,2"),
    r"no box\.npy.*nopbc": lambda f: (f / "set.000/box.npy").unlink(),
    r"force\.npy: not a whole": lambda f: (f / "set.000/force.npy").write_bytes(
        (f / "set.000/force.npy").read_bytes()[:-9]
    ),
    r"energy\.npy: not a whole": lambda f: edit(f, "energy", lambda values: values.astype(object)),
    r"no type\.raw": lambda f: (f / "type.raw").unlink(),
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.parametrize("split", ["train", "val"])
def test_mistakes_in_either_split_are_named(folder, message, split):
    MISTAKES[message](folder)
    with pytest.raises(InputError, match=message) as caught:
        build(**{"train": system_frames(), split: load(folder)}, model=TINY | {"type_map": NAMES})
    assert str(folder) in str(caught.value)


def test_an_empty_folder_and_broken_xyz_are_named(tmp_path):
    with pytest.raises(InputError, match="holds no frames"):
        load(tmp_path)
    xyz = write_xyz(tmp_path / "frames.xyz", system_frames())
    text = xyz.read_text()
    for broken, message in (
        (text.rsplit("\n", 2)[0], "frame 2.*ends before"),
        (text.replace("forces:R:3", "forces:R:2"), "frame 0.*7 columns"),
        (text.replace("energy=", "energy=x"), "frame 0: 'energy' is not made of numbers"),
    ):
        xyz.write_text(broken)
        with pytest.raises(InputError, match=message):
            build(load(xyz))


def test_unnamed_types_beside_named_ones_need_a_type_map(folder, tmp_path):
    write_system(tmp_path / "unnamed", system_frames(), names=None)
    with pytest.raises(InputError, match=r"unnamed.*model\.type_map"):
        build(load(tmp_path))
    assert build(load(tmp_path / "unnamed")).model.type_map == ["0", "1", "2"]


def test_too_small_a_sel_is_refused_with_one_that_works():
    sparse, dense = [random_frame(0, 4)], [random_frame(1, 20)]
    with pytest.raises(InputError, match=r"model\.sel=1: .*Use model\.sel=\[") as caught:
        build(sparse, val=dense, model=TINY | {"sel": 1})
    enough = [int(count) for count in str(caught.value).rpartition("[")[2].partition("]")[0].split(",")]
    assert build(sparse, val=dense).recipe["sel"] == [-(-count // 4) * 4 for count in enough]
    assert build(sparse, val=dense, model=TINY | {"sel": enough}).recipe["sel"] == enough
    with pytest.raises(InputError, match=r"model\.sel"):
        build(sparse, val=dense, model=TINY | {"sel": [enough[0] - 1, *enough[1:]]})


@given(st.integers(0, 10**6), st.integers(1, 5), st.tuples(*[st.booleans()] * 3), st.floats(1, 7))
def test_pairs_are_those_of_a_search_over_all_images(seed, num_atoms, periodic, rcut):
    (frame,) = read_all(source_of([random_frame(seed, num_atoms, periodic)]))
    shifts = (
        np.array(list(itertools.product(*(range(-4, 5) if flag else [0] for flag in periodic)))) @ frame.box
    )
    distances = np.linalg.norm(frame.coord[:, None, None] - frame.coord[:, None] + shifts, axis=-1)
    found = NeighbourFinder(GraphRules(SeAOptions(type_map=NAMES, rcut=rcut))).pairs(frame).distances()
    np.testing.assert_allclose(np.sort(found), np.sort(distances[(distances > 0) & (distances < rcut)]))


def test_the_neighbour_cache_keeps_to_its_limit_and_changes_nothing():
    frames, rules = read_all(source_of(system_frames(10))), GraphRules(SeAOptions(type_map=NAMES, rcut=3.5))
    cached, uncached = NeighbourFinder(rules, cache_mb=0.005), NeighbourFinder(rules)
    for frame in frames * 2:
        np.testing.assert_equal(cached.pairs(frame), uncached.pairs(frame))
    assert 0 < sum(part.nbytes for entry in cached._found.values() for part in entry) <= 5000
    for frame in frames * 2:
        np.testing.assert_equal(cached.selected(frame), uncached.selected(frame))
    assert not cached._found
    assert 0 < sum(part.nbytes for entry in cached._selected.values() for part in entry[:-1]) <= 5000
    assert len(cached._selected) < len(frames)


def test_generated_frames_do_not_depend_on_how_many_there_are():
    small, large = (atomistic.Emt(num_train=count, num_val=1, cells=1) for count in (2, 3))
    reader = FrameReader(small.options.elements, FIELDS, np.ones(2, dtype=bool))
    first, again, held_out = (
        reader.read(source.read([0])[0]) for source in (small.train, large.train, small.val)
    )
    assert_same([first], [again], 0)
    assert not np.array_equal(first.coord, held_out.coord)


@pytest.mark.parametrize(
    ("copy", "original", "count"),
    [
        ("hdf5/water.hdf5", "water/data_3", 20),
        ("extxyz/water.extxyz", "water_virial/data", 6),
        *((f"hdf5/molecules.hdf5#/{name}", f"nopbc/{name}", 12) for name in ("C1H4O2", "C3H3O4", "C4H3O1")),
    ],
)
def test_real_copies_match_their_sources(copy, original, count):
    root, reader = real_data("deepmd"), FrameReader(NAMES, FIELDS, np.ones(3, dtype=bool))
    assert_same(read_all(load(f"{root}/{copy}")), map(reader.read, load(root / original).read(range(count))))
