import h5py
import numpy as np
import pytest
import scipy.io
import torch

import runner
from runner.domains.pde import Darcy, Fields
from runner.domains.pde.darcy import gaussian_field, solve
from runner.store.model_file import read_model
from tests.support.folders import real_data
from tests.support.runs import TINY_DARCY, assert_same_result, train

X, Y = np.random.default_rng(0).random((2, 6, 5, 7))
TINY_FIELDS = [key for key in TINY_DARCY if not key.startswith("data.")] + ["data=fields"]


@pytest.mark.parametrize(("size", "centre"), [(17, 0.07344577), (33, 0.07361474), (65, 0.07365719)])
def test_the_solver_on_a_uniform_medium(size, centre):
    assert solve(np.ones((size, size)))[size // 2, size // 2] == pytest.approx(centre, abs=1e-8)


@pytest.mark.parametrize(("size", "error"), [(17, 3.19e-3), (33, 7.99e-4), (65, 2.00e-4)])
def test_the_solver_is_of_second_order(size, error):
    x, y = np.pi * np.mgrid[0 : 1 : size * 1j, 0 : 1 : size * 1j]
    a, u = 1 + (x + 2 * y) / np.pi, np.sin(x) * np.sin(y)
    forcing = 2 * np.pi**2 * a * u - np.pi * (np.cos(x) * np.sin(y) + 2 * np.sin(x) * np.cos(y))
    assert abs(solve(a, forcing) - u).max() == pytest.approx(error, rel=0.01)


def test_generated_media_have_the_benchmarks_variance_and_splits_share_none():
    generator = np.random.default_rng(0)
    assert np.mean([gaussian_field(32, generator) ** 2 for _ in range(2000)]) == pytest.approx(
        0.0853, rel=0.05
    )
    data = Darcy(num_train=20, num_val=20)
    assert (
        len({sample.x.tobytes() for split in (data.train, data.val) for sample in split.read(range(20))})
        == 40
    )


def write_hdf5(path, header=b"", **arrays):
    with h5py.File(path, "w", userblock_size=512 if header else None) as file:
        file.update(arrays)
    with path.open("r+b") as file:
        file.write(header)


WRITERS = {
    "v5.mat": lambda path: scipy.io.savemat(path, {"coeff": X, "sol": Y, "Kcoeff": X[:1]}),
    "v73.mat": lambda path: write_hdf5(path, b"MATLAB 7.3", coeff=X.T, sol=Y.T),
    "converted.npz": lambda path: np.savez(path, coeff=X, sol=Y),
    "UPPER.PT": lambda path: torch.save(
        {"x": torch.tensor(X.T.copy()).permute(2, 1, 0), "y": torch.tensor(Y)}, path
    ),
    "pdebench.hdf5": lambda path: write_hdf5(path, nu=X, tensor=Y[:, None], **{"x-coordinate": np.arange(5)}),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_samples(tmp_path, name):
    WRITERS[name](tmp_path / name)
    data = Fields(train=str(tmp_path / name), num_val=2, subsample=2)
    assert (len(data.train), data.train.sizes().tolist()) == (4, [12] * 4)
    for sample, index in zip(data.train.read([3, 0]) + data.val.read([1]), [3, 0, 5], strict=True):
        np.testing.assert_array_equal(sample.x[..., 0], X[index, ::2, ::2])
        np.testing.assert_array_equal(sample.y[..., 0], Y[index, ::2, ::2])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_file_cut_short_is_named(tmp_path, name, share):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(runner.InputError, match=name):
        Fields(train=str(path))


@pytest.mark.parametrize("name", ["darcy_test_16.pt", "darcy_6x16x16_v5.mat", "darcy_6x16x16_v73.mat"])
def test_real_files_are_not_transposed(name):
    (sample,) = Fields(train=str(real_data(f"darcy/{name}"))).train.read([0])
    assert (sample.y[3, 10, 0], sample.y[10, 3, 0]) == pytest.approx((0.2347459, 0.2835016), abs=1e-7)


def test_hdf5_is_read_sample_by_sample(tmp_path):
    damaged = Y.copy()
    damaged[2, 1, 1], damaged[3] = np.inf, np.nan
    write_hdf5(tmp_path / "a.h5", x=X, y=damaged)
    source = Fields(train=str(tmp_path / "a.h5")).train
    np.testing.assert_array_equal(source.read([1])[0].y[..., 0], Y[1])
    with pytest.raises(runner.InputError, match=r"a\.h5, sample 2: 'y' holds infinity"):
        source.read([2])
    with pytest.raises(runner.InputError, match=r"a\.h5, sample 3: 'y' holds NaN or fill values only"):
        source.read([3])


def test_ambiguous_shapes_are_refused_until_the_axes_are_given(tmp_path):
    values = np.random.default_rng(0).random((4, 2, 5, 3))
    np.savez(tmp_path / "a.npz", x=values, y=values)
    with pytest.raises(runner.InputError, match=r"data\.axes=\{x:nxyc\}"):
        Fields(train=str(tmp_path / "a.npz"))
    expected = {"first": np.moveaxis(values[0], 0, -1), "last": values[0]}
    for axis, sample in expected.items():
        np.testing.assert_array_equal(
            Fields(train=str(tmp_path / "a.npz"), channel_axis=axis).train.read([0])[0].x, sample
        )
    assert Fields(train=str(tmp_path / "a.npz"), grid_axes=3).train.form.grid == (2, 5, 3)


@pytest.mark.parametrize(
    ("files", "sizes", "warning"),
    [
        ({"train": ["a"], "test": ["a"]}, {}, "5 of the 6 samples of data.test"),
        ({"train": ["a", "b"], "val": ["link"]}, {}, "6 of the 6 samples of data.val"),
        ({"train": ["a", "a"]}, {}, "1 of the 1 samples of data.val"),
        ({"train": ["a", "b"], "val": ["b"]}, {"num_train": 6}, None),
        ({"train": ["a"], "test": ["b"]}, {}, None),
    ],
)
def test_held_out_samples_that_are_trained_on_warn(tmp_path, files, sizes, warning):
    for shift, name in enumerate("ab"):
        np.savez(tmp_path / f"{name}.npz", x=X + shift, y=Y + shift)
    (tmp_path / "link.npz").symlink_to(tmp_path / "a.npz")
    keys = [f"data.{key}={[f'{tmp_path}/{name}.npz' for name in names]}" for key, names in files.items()]
    keys += [f"data.{key}={size}" for key, size in sizes.items()]
    train(tmp_path / "run", "data=fields", *keys, "training.steps=0")
    log = (tmp_path / "run" / "run.log").read_text()
    assert warning in log if warning else "trained on" not in log


@pytest.mark.parametrize("positions", ["pos", "x"])
def test_a_mesh_without_an_input_is_refused_if_arrays_would_go_unread(tmp_path, positions):
    arrays, keys = {positions: X[..., :2], "y": Y}, {"train": f"{tmp_path}/a.npz", "position_key": positions}
    np.savez(tmp_path / "a.npz", **arrays)
    Fields(**keys)
    np.savez(tmp_path / "a.npz", **arrays, load=X)
    assert Fields(**keys, input_key="load").train.form.input_channels == 7
    assert Fields(**keys, input_key=[]).train.form.input_channels == 0
    with pytest.raises(runner.InputError, match=r"load would go unread.*data\.input_key=load"):
        Fields(**keys)


def test_a_header_that_claims_terabytes_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in "xy":
            file.create_dataset(name, (10**10, 16, 16), "f4", chunks=(1, 16, 16))
    with pytest.raises(runner.InputError, match="claims"):
        Fields(train=str(tmp_path / "a.h5"))


@pytest.mark.slow
def test_padded_meshes_with_time_train_alike_in_any_micro_batch(tmp_path):
    generator = np.random.default_rng(0)
    mask = np.arange(12) < generator.integers(3, 13, (14, 1))
    pos, time = generator.random((14, 12, 3)), generator.random(14)
    np.savez(tmp_path / "a.npz", pos=pos, mask=mask, t=time, y=np.where(mask, np.sin(pos.sum(-1)), np.nan))
    keys = [
        *TINY_FIELDS,
        f"data.train={tmp_path}/a.npz",
        "data.time_key=t",
        "data.num_val=4",
        "training.precision=fp64",
    ]
    train(tmp_path / "whole", *keys, "logging.plots=true")
    train(tmp_path / "single", *keys, "training.micro_batch_size=1")
    assert_same_result(tmp_path / "single", tmp_path / "whole", 1e-11)
    assert (tmp_path / "whole" / "plots" / "fields.png").exists()


def test_options_given_beside_a_saved_architecture_are_honoured_or_named(tmp_path):
    train(tmp_path / "a", *TINY_DARCY, "training.steps=0")
    keys = [f"init_from={tmp_path}/a", "init.architecture=true", "model.dropout=0.25", "model.n_layers=3"]
    train(tmp_path / "b", *TINY_DARCY, "training.steps=0", *keys)
    assert read_model(tmp_path / "b", "last").recipe["network"]["dropout"] == 0.25
    assert "the given ones: model.n_layers=2 (not 3).\n" in (tmp_path / "b/run.log").read_text()


def test_scores_count_every_sample_in_physical_units(tmp_path):
    summary = train(tmp_path, *TINY_DARCY, "training.precision=fp64")
    data = Darcy(resolution=6, num_train=11, num_val=7)
    x, y = (np.stack([getattr(sample, field) for sample in data.val.read(range(7))]) for field in "xy")
    mean_field = np.mean([sample.y for sample in data.train.read(range(11))], 0)
    for prefix, prediction in (
        ("", runner.load(tmp_path)(torch.tensor(x)).detach().numpy()),
        ("baseline/", mean_field),
    ):
        errors = [
            np.linalg.norm(error) / np.linalg.norm(true)
            for error, true in zip(prediction - y, y, strict=True)
        ]
        assert summary["val"][f"{prefix}rel_l2"] == pytest.approx(np.mean(errors), rel=1e-12)
        assert summary["val"][f"{prefix}rmse"] == pytest.approx(
            np.sqrt(np.mean((prediction - y) ** 2)), rel=1e-12
        )
