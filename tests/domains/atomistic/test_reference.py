"""Models, statistics, losses and gradients against values computed by DeePMD-kit."""

import functools
import json
import re

import h5py
import numpy as np
import pytest
import torch

from runner.domains import atomistic
from runner.domains.atomistic.config.deepmd_input import Section
from runner.domains.atomistic.convert.parts import convert_loss, convert_model
from runner.domains.atomistic.data.conventions import ReadOptions
from runner.domains.atomistic.data.finding import find_systems
from runner.domains.atomistic.data.frames import StoredFrame
from runner.domains.atomistic.data.source import FrameSource, system_probabilities
from runner.domains.atomistic.training.least_squares import output_statistics
from tests.domains.atomistic.harness import build, source_of
from tests.support.folders import REFERENCE, real_data

pytestmark = pytest.mark.reference

FOLDER = REFERENCE / "atomistic"
CASES = sorted(path.stem for path in FOLDER.glob("*.npz"))
LOSSES = {
    "ener": "EnerLoss",
    "ener_spin": "EnerSpinLoss",
    "tensor": "TensorLoss",
    "dos": "DosLoss",
    "property": "PropertyLoss",
}
OUTPUTS = {
    "atom_energy": "atom_ener",
    "dipole": "atom_dipole",
    "global_dipole": "dipole",
    "polar": "atom_polarizability",
    "global_polar": "polarizability",
}
RENAMES = [
    (r"^layers", "descriptor.blocks"),
    (r"^(edge_embd|angle_embd|mix_cs_mlp)", r"descriptor.\1"),
    (r"^(chg|spin)_embedding", r"descriptor.\1_embedding.weight"),
    (r"embed\.n(\d+)", r"descriptor.nets.0.\1"),
    (r"embed\.c(\d+)_n(\d+)", r"descriptor.nets.\1.\2"),
    (r"^embed", "descriptor.net"),
    (r"^strip", "descriptor.strip"),
    (r"^tebd", "descriptor.type_embedding.weight"),
    (r"^attn", "descriptor.blocks"),
    (r"^fit\.t(\d+)", r"fitting.nets.\1"),
    (r"^fit\.", "fitting.nets.all."),
    (r"\.ln\.", ".norm."),
    (r"\.w$", ".weight"),
    (r"\.b$", ".bias"),
]


def assert_close(actual, expected, what, tolerance=1e-10):
    actual = actual.detach().numpy() if isinstance(actual, torch.Tensor) else np.asarray(actual)
    limit = tolerance * max(1, np.abs(expected).max())
    np.testing.assert_allclose(actual.ravel(), np.ravel(expected), rtol=0, atol=limit, err_msg=what)


class Case:
    def __init__(self, name, scratch):
        self.data = dict(np.load(FOLDER / f"{name}.npz"))
        self.config = json.loads(str(self.data["config"]))
        self.batches = [key.split("/")[0] for key in self.data if key.endswith("/atype")]
        self.scratch = scratch

    def group(self, prefix):
        return {key.removeprefix(prefix): value for key, value in self.data.items() if key.startswith(prefix)}

    def frames(self, batch):
        arrays = {key: values for key, values in self.group(f"{batch}/").items() if "/" not in key}
        arrays |= self.group(f"{batch}/label/")
        return [
            StoredFrame(types, ("box" in arrays,) * 3, {key: values[index] for key, values in arrays.items()})
            for index, types in enumerate(arrays["atype"])
        ]

    def weights(self, prefix):
        """Under this package's names, and with linear maps stored as (out, in)."""
        return {
            functools.reduce(lambda key, rule: re.sub(*rule, key), RENAMES, key): (
                value.T if key.endswith(".w") else value
            )
            for key, value in self.group(prefix).items()
        }

    def build(self, loss_name=None):
        """With the statistics of our own, and the reference's weights."""
        if "table" in self.data:
            np.savetxt(self.scratch / "table.txt", self.data["table"])
            self.config["model"]["use_srtab"] = str(self.scratch / "table.txt")
        options = convert_model(Section(self.config["model"])).recipe
        options["fitting"]["case_index"] = int(self.data.get("case_index", 0))
        options["keep_all_neighbours"] = False  # The batch "overflow" has more neighbours than sel.
        losses = self.config["losses"]
        kind, loss = convert_loss(Section(losses[loss_name or next(iter(losses))]))
        frames = [frame for batch in ("bulk", "tiny", "cluster") for frame in self.frames(batch)]
        built = build(
            source_of(frames, options["type_map"]), getattr(atomistic, LOSSES[kind])(**loss), options
        )
        weights = self.weights("weight/")
        for name, parameter in built.model.named_parameters():
            parameter.data.copy_(torch.from_numpy(weights[name]))
        if hasattr(built.model.fitting, "scale"):
            # DeePMD multiplies the shift by the scale too, which spoils its first guess.
            built.model.fitting.bias *= built.model.fitting.scale[:, None]
        return built


@pytest.fixture(params=CASES)
def case(request, tmp_path):
    return Case(request.param, tmp_path)


def test_statistics(case):
    built = case.build()
    environment, rules = built.model.descriptor.environment, built.model.rules
    ours = {"env_mean": environment.mean, "env_std": environment.std}
    for name, standardise in built.model.fitting.inputs.items():
        ours |= {f"{name}_mean": standardise.mean, f"{name}_std": standardise.std}
    expected = case.group("stat/")
    used = np.flatnonzero(rules.has_output)
    for name, values in zip(
        ("out_bias", "out_std"), output_statistics(built.task.setup.survey, rules), strict=True
    ):
        ours[name], expected[name] = values[used], expected[name][used]
    for name, values in expected.items():
        assert_close(ours[name], values, name)


def test_outputs(case):
    built = case.build()
    for batch in case.batches:
        graph = built.batch(case.frames(batch)).graph
        expected, is_real = case.group(f"{batch}/out/"), case.data[f"{batch}/atype"] >= 0
        outputs = built.model(graph, {"force", "virial", "hessian"} & expected.keys())
        if "descriptor" in expected:
            full = graph.expand(built.model.unit)
            outputs["descriptor"] = built.model.descriptor(full, full.vectors).invariant[graph.atom_node]
        for name, values in expected.items():
            ours = outputs[OUTPUTS.get(name, name)]
            if name == "hessian":
                values, ours = _real_blocks(values, ours, is_real.repeat(3, axis=1))
            elif len(ours) != len(is_real):
                values = values[is_real]
            assert_close(ours, values, f"{batch}/{name}")


def _real_blocks(expected, ours, is_real):
    ours = ours.unflatten(1, (is_real.sum(1).max(), -1))
    return (
        np.concatenate(
            [matrix[keep][:, keep].ravel() for matrix, keep in zip(expected, is_real, strict=True)]
        ),
        torch.cat(
            [matrix[:size, :size].flatten() for matrix, size in zip(ours, is_real.sum(1), strict=True)]
        ),
    )


def deepmd_total(built, batch, options, lr_ratio):
    """The loss on DeePMD's scale, which for properties is not a mean over frames."""
    total = built.loss(batch, lr_ratio=lr_ratio)
    if options["type"] != "property" or options["loss_func"] == "mape":
        return total
    if options["loss_func"] == "rmse":
        return (total / built.model.options.fitting.task_dim).sqrt()
    return total * len(batch.graph.sizes)


def test_losses_and_metrics(case):
    for name, options in case.config["losses"].items():
        built = case.build(name)
        for batch_name in case.batches:
            expected = case.group(f"{batch_name}/loss/{name}/")
            if not expected:
                continue
            batch = built.batch(case.frames(batch_name))
            total = deepmd_total(built, batch, options, case.config["lr_ratio"])
            scores = built.scores(built.batch(case.frames(batch_name), training=False))
            ours = (
                scores
                | {"total": total, "rmse": total.sqrt()}
                | _deepmd_metrics(built, batch, options, scores)
            )
            for metric, value in expected.items():
                if metric.startswith("l2_"):  # The squares of others.
                    continue
                assert_close(ours[metric], value, f"{batch_name}/{name}/{metric}")


def _deepmd_metrics(built, batch, options, scores):
    """Those that DeePMD derives from its terms, where our scores are plain errors."""
    if options["type"] == "property":
        return {"mae": scores["mae_property"], "rmse": scores["rmse_property"]}
    if options.get("relative_f"):
        return {"rmse_f": scores["loss/f"] ** 0.5}
    if options.get("f_use_norm") and options["loss_func"] == "mae":
        return {"mae_f": scores["loss/f"]}
    sizes = batch.graph.num_atoms
    terms = [
        term
        for term in built.task.setup.val.terms
        if term.metric.startswith("global") and sizes.min() < sizes.max()
    ]
    return {f"rmse_{term.metric}": scores[f"loss/{term.name}"] ** 0.5 / sizes.mean() for term in terms}


def test_gradients(case):
    built = case.build()
    options = next(iter(case.config["losses"].values()))
    ours = built.gradients(
        deepmd_total(built, built.batch(case.frames("bulk")), options, case.config["lr_ratio"])
    )
    for name, expected in case.weights("grad/").items():
        # Types without an output have no fitting net here, and a gradient of zero there.
        assert_close(ours.get(name, np.zeros_like(expected)), expected, name)


@pytest.fixture(scope="module")
def real():
    return json.loads((FOLDER / "real_data.json").read_text())


def real_source(names, **sampling):
    return FrameSource(
        [s for name in names for s in find_systems(str(real_data(f"deepmd/{name}")), ReadOptions())],
        **sampling,
    )


def test_water_statistics(real):
    water = real["water"]
    options = {key: water[key] for key in ("type_map", "rcut", "rcut_smth", "sel")}
    source = real_source([f"water/data_{index}" for index in range(3)])
    first = [
        system.sets[0].load(index, ["energy", "force"]) for system in source.systems for index in range(4)
    ]
    sample = build(source_of(first, water["type_map"]), model=options).model
    assert_close(sample.descriptor.environment.mean, water["sample"]["env_mean"], "env_mean")
    assert_close(sample.descriptor.environment.std, water["sample"]["env_std"], "env_std")
    whole = build(source, model=options, val=source_of(first[:1], water["type_map"]))
    for model, expected in ((sample, water["sample"]), (whole.model, water["all"])):
        assert_close(model.fitting.bias, expected["out_bias"], "out_bias")
        assert_close(model.fitting.spread[0], expected["out_std"], "out_std")
    assert whole.task.setup.survey["most_neighbours"].tolist() == water["all"]["max_neighbours"]
    assert_close(whole.task.setup.survey["min_distance"], water["all"]["min_distance"], "distance", 1e-6)


def test_bias_of_molecules(real):
    expected = real["nopbc_bias"]
    model = {"type_map": expected["type_map"]}
    head = build(
        real_source(expected["systems"]), model=model, val=real_source(expected["systems"][-1:])
    ).model.fitting
    assert_close(head.bias, expected["out_bias"], "out_bias")
    assert_close(head.spread[0], expected["out_std"], "out_std")


def test_system_probabilities(real):
    for sampling in real["sampling"]["cases"]:
        rule = sampling.get("auto_prob", "prob_sys_size"), sampling.get("sys_probs")
        assert_close(
            system_probabilities(np.array(sampling["n_batches"]), *rule), sampling["prob"], str(sampling)
        )


def test_statistics_that_deepmd_cached():
    with h5py.File(REFERENCE / "stat-cache" / "water_se_e2_a.hdf5") as file:
        cached = file["O H"]
        (sums,) = (group for group in cached.values() if isinstance(group, h5py.Group))
        count, total, squares = np.array(
            [[sums[f"{part}_{t}"] for part in "ra"] for t in range(2)]
        ).transpose(2, 0, 1)
        bias, spread = cached["bias_atom_energy"][()], cached["std_atom_energy"][()]
    model = build(real_source(["water/data_0"]), model={"sel": [46, 92]}).model
    assert_close(model.descriptor.environment.mean, (total / count)[:, 0], "mean", 1e-10)
    assert_close(
        model.descriptor.environment.std, np.sqrt(squares / count - (total / count) ** 2), "std", 1e-10
    )
    assert_close(model.fitting.bias, bias, "bias", 1e-10)
    assert_close(model.fitting.spread, spread, "spread", 1e-10)
