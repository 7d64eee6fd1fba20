"""Starting from trained potentials: the learning rate, the first bias, and MACE's own files."""

import itertools
import os
import pickle

import ase.build
import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.singlepoint import SinglePointCalculator

import runner
from runner.domains import atomistic
from runner.domains.atomistic.families.mace.model import import_mace
from runner.store import upgrade
from tests.domains.atomistic import harness
from tests.support.runs import compose, train, weights

ATOMS = ["experiment=atoms", "training.steps=0", "training.precision=fp64"]
E0S = np.array([[-0.6, -2040.123456789, -1.5], [-3.0, -4.0, -5.0]])
"""Of Cu, Ag and Au, for two heads."""
TOLERANCE = 1e-7
"""MACE's pair repulsion rounds a constant to torch's default precision, which is float32."""


def alloy(seed, symbols="Cu3Au"):
    atoms = ase.build.bulk("Cu", a=3.5, cubic=True)
    atoms.symbols = symbols
    atoms.rattle(0.2, seed=seed)
    return atoms


def write_labelled(path, frames, calculator, shift=0.0):
    """Writes the frames with the calculator's labels, and with `shift` eV an atom added."""
    for atoms in frames:
        energy = calculator.get_potential_energy(atoms) + shift * len(atoms)
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=calculator.get_forces(atoms))
    ase.io.write(path, frames)
    return [f"data.train={path}", f"data.val={path}"]


def assert_same_predictions(run, calculator, frames, tolerance):
    ours = atomistic.Calculator(run)
    for atoms, name in itertools.product(frames, ("energy", "forces", "stress")):
        expected = calculator.get_property(name, atoms)
        np.testing.assert_allclose(ours.get_property(name, atoms), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("experiment", ["atoms", "potential", "potential_multitask"])
def test_trained_weights_get_a_gentle_learning_rate_unless_one_is_given(experiment):
    def rate(*keys):
        files = ["data.train=a"] * (experiment == "atoms")
        return runner.compose(f"experiment={experiment}", *files, *keys)["schedule"]["start_lr"]

    assert rate() >= 1e-2
    assert rate("init_from=a") == (3e-4 if experiment == "atoms" else 1e-3)
    assert rate("init_from=a", "model=se_a") == 1e-3
    assert rate("init_from=a", "schedule.start_lr=0.03") == 0.03
    if experiment != "potential_multitask":
        assert rate("model=sevennet") == 1e-3


class Trained(torch.nn.Module):
    """Stands for a published model. It gives the labels of `dimers` exactly, in evaluation mode."""

    rcut = 3.0

    def __init__(self, stiffness=5.0):
        super().__init__()
        self.stiffness = torch.nn.Parameter(torch.tensor(stiffness))
        self.dropout = torch.nn.Dropout(0.5)

    def forward(self, graph):
        pairs = self.dropout(self.stiffness * (graph.vectors.norm(dim=1) - 1) ** 2 / 2)
        return pairs.new_full((len(graph.types),), -10.0).index_add(0, graph.centre, pairs)


def dimers(folder, *keys, **model):
    """The config of a run of `Trained`, on labels that lie 1 eV an atom above its energies."""
    header = "2\nProperties=species:S:1:pos:R:3:forces:R:3 energy="
    lines = [
        f"{header}{-18 + 5 * x**2}\nH 0 0 0 {10 * x} 0 0\nH {1 + x} 0 0 {-10 * x} 0 0\n"
        for x in (-0.1, 0, 0.2)
    ]
    (folder / "all.xyz").write_text("".join(lines))
    config = compose(
        folder / "run", *ATOMS, f"data.train={folder}/all.xyz", f"data.val={folder}/all.xyz", *keys
    )
    return config | {"model": {"_target_": f"{__name__}.Trained", **model}}


@pytest.mark.parametrize(
    ("mode", "bias", "from_file"),
    [
        *(("auto", 1, from_file) for from_file in (False, True)),
        *(("keep", 0, from_file) for from_file in (False, True)),
        ("change", 1, False),
        ("set", -9 + 0.125 / 3, True),
    ],
)
def test_a_trained_network_is_not_counted_twice(tmp_path, mode, bias, from_file):
    torch.save(Trained().state_dict(), tmp_path / "state.pt")
    keys = [f"init_from={tmp_path}/state.pt"] * from_file
    runner.run(dimers(tmp_path, f"init.bias={mode}", *keys, stiffness=1.0 if from_file else 5.0))
    assert weights(tmp_path / "run")["fitting.bias"].item() == pytest.approx(bias, abs=1e-12)


def test_a_first_bias_that_cannot_be_had_is_refused(tmp_path):
    with pytest.raises(runner.InputError, match=r"all\.xyz.*not finite"):
        runner.run(dimers(tmp_path, stiffness=float("inf")))
    with pytest.raises(runner.InputError, match=r"init\.bias.*no bias to keep"):
        train(tmp_path / "new", *ATOMS, "model=se_a", f"data.train={tmp_path}/all.xyz", "init.bias=keep")


@pytest.mark.parametrize(
    ("target", "source", "given", "expected"),
    [
        ("my.Network", None, "auto", "set"),
        ("my.Network", "a.pt", "keep", "set"),
        ("my.Network", "runs/a", "keep", "keep"),
        ("runner.domains.atomistic.Mace", "a.pt", "keep", "set"),
        ("runner.domains.atomistic.Mace", None, "auto", "auto"),
        ("runner.domains.atomistic.SeA", "a.pt", "keep", "keep"),
    ],
)
def test_a_run_of_format_1_begins_with_the_fit_to_its_labels(target, source, given, expected):
    stored = {"model": {"_target_": target}, "init_from": source, "init": {"bias": given}}
    loss = {"loss": {"_target_": "runner.domains.atomistic.EnerLoss"}}
    for config in (stored | loss, stored | {"loss": None, "tasks": {"a": loss | {"model": {}}}}):
        assert upgrade.upgraded("config", config, "")["init"]["bias"] == expected
    assert upgrade.upgraded("config", stored | {"loss": {"_target_": "my.loss"}}, "")["init"]["bias"] == given


def test_the_last_metrics_shown_are_from_after_the_final_bias(tmp_path):
    summary = runner.run(dimers(tmp_path, "init.bias=keep", "training.final_bias=set"))
    shown = [line for line in (tmp_path / "run/run.log").read_text().splitlines() if "rmse_e" in line]
    assert " rmse_e 1 " in shown[0]
    assert f" rmse_e {summary['val']['rmse_e']:.4g} " in shown[-1] and summary["val"]["rmse_e"] > 9


def test_a_pickle_is_loaded_only_with_trust(tmp_path):
    class Touches:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "touched"),)

    torch.save({"state_dict": Trained().state_dict(), "extra": Touches()}, tmp_path / "a.ckpt")
    with pytest.raises(runner.InputError, match=r"a\.ckpt.*init\.trust=true"):
        runner.run(dimers(tmp_path, f"init_from={tmp_path}/a.ckpt"))
    assert not (tmp_path / "touched").exists()
    torch.save(Trained(7.0), tmp_path / "whole.pt", pickle_module=pickle)
    runner.run(dimers(tmp_path, f"init_from={tmp_path}/whole.pt", "init.trust=true"))
    assert weights(tmp_path / "run")["network.stiffness"].item() == 7


def their_mace(first="RealAgnosticInteractionBlock", later="RealAgnosticResidualInteractionBlock", **options):
    """A tiny model for Cu, Ag and Au, with the shapes of buffers that MACE's own trainer gives."""
    modules = import_mace()
    from e3nn.o3 import Irreps

    num_heads = len(options.get("heads", "1"))
    arguments = {
        **{"r_max": 3.3, "num_bessel": 4, "num_polynomial_cutoff": 6, "max_ell": 1, "num_interactions": 2},
        **{"correlation": 2, "radial_MLP": [3], "gate": torch.nn.functional.silu, "avg_num_neighbors": 11.5},
        **{"hidden_irreps": "2x0e", "MLP_irreps": "3x0e", "num_elements": 3, "atomic_numbers": [29, 47, 79]},
        "interaction_cls_first": modules.interaction_classes[first],
        "interaction_cls": modules.interaction_classes[later],
        "atomic_energies": E0S[:num_heads],
        "atomic_inter_scale": [0.8, 1.7][:num_heads],
        "atomic_inter_shift": [-3.0, 0.5][:num_heads],
    } | options
    arguments |= {key: Irreps(value) for key, value in arguments.items() if key.endswith("_irreps")}
    with harness.default_dtype(torch.float64), torch.random.fork_rng():
        torch.manual_seed(0)
        return modules.ScaleShiftMACE(**arguments)


def their_calculator(model, **options):
    from mace.calculators import MACECalculator

    with harness.default_dtype(torch.float64):
        return MACECalculator(models=[model], default_dtype="float64", **options)


@pytest.fixture(scope="module")
def two_heads(tmp_path_factory):
    """A model with the options of MACE's latest published ones, and its file."""
    block = "RealAgnosticResidualNonLinearInteractionBlock"
    model = their_mace(
        *(block, block),
        **{"heads": ["pbe", "scan"], "pair_repulsion": True, "distance_transform": "Agnesi"},
        **{"hidden_irreps": "2x0e+2x1o", "edge_irreps": "1x0e+1x1o", "use_edge_irreps_first": True},
        **{"apply_cutoff": False, "use_agnostic_product": True},
        readout_cls=import_mace().readout_classes["NonLinearBiasReadoutBlock"],
    )
    torch.save(model, path := tmp_path_factory.mktemp("mace") / "two.model")
    return model, path


@pytest.mark.slow
def test_a_file_of_mace_needs_no_other_key_and_gives_its_predictions(tmp_path, two_heads):
    theirs, run = their_calculator(two_heads[0], head="scan"), tmp_path / "run"
    (source := tmp_path / "copy.model").write_bytes(two_heads[1].read_bytes())
    keys = [*ATOMS, "model=mace", *write_labelled(tmp_path / "a.xyz", [alloy(0), alloy(1)], theirs, shift=2)]
    train(run, *keys, f"init_from={source}", "init.trust=true", "model.head=scan", "init.bias=keep")
    source.unlink()
    assert weights(run)["fitting.bias"].flatten().tolist() == E0S[1].tolist()
    assert_same_predictions(run / "model.safetensors", theirs, [alloy(2, "CuAg2Au")], TOLERANCE)
    # The run takes the file's place: it has the options and the head, and its bias follows the labels.
    summary = train(tmp_path / "next", *keys, f"init_from={run}", "init.architecture=true")
    assert summary["val"]["rmse_e"] < 1e-7


@pytest.mark.slow
def test_a_run_from_a_file_of_mace_resumes_without_it(tmp_path):
    options = {"use_last_readout_only": True, "distance_transform": "Soft"}
    model = their_mace(gate=torch.tanh, use_so3=True, atomic_inter_scale=0.8, **options)
    del model.heads  # The files of MACE's first releases have none.
    torch.save(model, source := tmp_path / "one.model")
    keys = write_labelled(tmp_path / "a.xyz", [alloy(0), alloy(1)], their_calculator(model), shift=2)
    keys += ["experiment=atoms", "model=mace", f"init_from={source}", "init.trust=true", "training.steps=2"]
    keys += ["schedule.start_lr=1e-9"]
    assert train(tmp_path / "run", *keys, "training.stop_at_step=1")["step"] == 1
    source.unlink()
    summary = train(tmp_path / "run", *keys)
    assert summary["step"] == 2 and max(summary["val"]["rmse_e"], summary["val"]["rmse_f"]) < 1e-5


@pytest.mark.slow
def test_a_state_dict_of_mace_keeps_its_e0s(tmp_path):
    blocks = "RealAgnosticDensityInteractionBlock", "RealAgnosticDensityResidualInteractionBlock"
    model = their_mace(*blocks, radial_type="gaussian", pair_repulsion=True, distance_transform="Agnesi")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    theirs = their_calculator(model)
    options = "rcut=3.3 num_bessel=4 num_polynomial_cutoff=6 max_ell=1 correlation=2 radial_MLP=[3] "
    options += "radial_type=gaussian "
    options += (
        "hidden_irreps=2x0e MLP_irreps=3x0e avg_num_neighbors=11.5 elements=[Cu,Ag,Au] pair_repulsion=true "
    )
    options += f"distance_transform=Agnesi interaction_first={blocks[0]} interaction={blocks[1]}"
    keys = [*ATOMS, "model=mace", *(f"model.{each}" for each in options.split()), "init.bias=keep"]
    keys += write_labelled(tmp_path / "a.xyz", [alloy(0, "AuCu3")], theirs, shift=2)
    keys += [f"init_from={tmp_path}/state.pt", "model.type_map=[Au,Cu,Ag]"]
    train(tmp_path / "run", *keys)
    assert_same_predictions(tmp_path / "run", theirs, [alloy(1, "AuAgCu2")], TOLERANCE)


@pytest.mark.slow
def test_a_file_of_mace_that_does_not_fit_is_refused(tmp_path, two_heads):
    model, path = two_heads
    keys = [*ATOMS, "model=mace", "init.trust=true", f"init_from={path}"]
    data = write_labelled(tmp_path / "a.xyz", [alloy(0)], their_calculator(model, head="pbe"))
    with pytest.raises(runner.InputError, match=r"model\.head.*pbe, scan"):
        train(tmp_path / "run", *keys, *data)
    (tmp_path / "b.xyz").write_text((tmp_path / "a.xyz").read_text().replace("Au ", "Pt "))
    with pytest.raises(runner.InputError, match="no weights for Pt, only for Cu, Ag, Au"):
        train(tmp_path / "run", *keys, f"data.train={tmp_path}/b.xyz", "model.head=pbe")
    edited = their_mace()
    edited.spherical_harmonics.normalize = False  # No option can say this.
    torch.save(edited, tmp_path / "edited.model")
    with pytest.raises(runner.InputError, match="options do not describe"):
        train(tmp_path / "run", *keys[:-1], *data, f"init_from={tmp_path}/edited.model")
