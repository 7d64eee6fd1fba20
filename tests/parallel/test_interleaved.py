"""A pipeline with several stages on each rank gives the weights of one process."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

import runner
from runner.parallel.buffers import RunningBuffers
from runner.parallel.link import Link, Output
from runner.parallel.stage_states import StageStates
from runner.parallel.world import Channel, World
from tests.engine.test_own_parts import Regression
from tests.parallel.harness import assert_layouts_equal_one_process
from tests.support import processes
from tests.support.assembled import Assembled, assembled
from tests.support.devices import ON_DEVICE, num_ranks
from tests.support.layouts import INTERLEAVED, assert_layouts_are_exact
from tests.support.runs import assert_same_result, train_all
from tests.support.survivors import train_each

pytestmark = pytest.mark.xdist_group("interleaved")

CHUNKS = {"pipeline_parallel": 2, "pipeline_chunks": 2, "pipeline_split": [1, 1, 2, 1], "micro_batch_size": 2}


@pytest.mark.slow
def test_a_layout_equals_one_process_and_resumes(tmp_path):
    assert_layouts_are_exact(tmp_path, INTERLEAVED[2], 2, optimizers=["adamw"])


@pytest.mark.slow
@pytest.mark.parametrize("processes", [3, 4])
def test_a_layout_of_more_ranks_equals_one_process(tmp_path, processes):
    layouts, optimizers = INTERLEAVED[processes], ["hybrid_muon", "adamw"]
    assert_layouts_equal_one_process(tmp_path, layouts, processes, optimizers=optimizers)


@pytest.mark.gpu
def test_a_layout_on_devices_equals_one_process_and_resumes(tmp_path):
    if num_ranks() < 2:
        pytest.skip("needs two devices")
    count = min(torch.accelerator.device_count(), 4)
    keys = [ON_DEVICE, "training.deterministic=true"]
    assert_layouts_are_exact(tmp_path, INTERLEAVED[count], count, *keys)


class Stateful(Assembled):
    """Counts its passes, and changes its input in place."""

    passes = 0

    def forward(self, points):
        self.passes += self.training
        return super().forward(points.mul_(0.5)) * (1 + self.passes * self.training)


class Sampling(Assembled):
    """Is random in evaluation too. Every stage must add the same noise."""

    def forward(self, points):
        noise = torch.randn_like(points)
        return super().forward(points + noise) + noise.sum(1)[:, :2]


class Skipping(nn.Module):
    """Some micro-batches skip a planned module, which is the only one of its stage.

    The second pipeline rank has no trainable weight, and its first stage only sometimes has a gradient.
    """

    pipeline_plan = ("layers.*",)

    def __init__(self, parts, depth):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3).requires_grad_(index % 2 == 0) for index in range(4))

    def forward(self, points):
        x, is_taken = points, points[:, [0, 1, 1, 2], :1, None] > 0
        is_taken[:, 2] = True
        for index, layer in enumerate(self.layers):
            if is_taken[:, index].any():
                x = torch.where(is_taken[:, index], layer(x).tanh(), x)
        return x.mean(1)[:, :2]


class Supplied(Assembled):
    """Supplies a leaf tensor in a first stage without trainable weights, and writes down its gradients."""

    def __init__(self, parts, depth, file):
        super().__init__(["frozen"], depth)
        self.file = Path(file)
        self.embed.forward = self.supply

    def supply(self, points):
        leaf = points.repeat(1, 1, 2).requires_grad_()
        leaf.register_post_accumulate_grad_hook(self.write)
        return leaf

    def write(self, leaf):
        with self.file.open("a") as file:
            print(float(leaf.grad.sum()), file=file)


class Shifting(Regression):
    """Changes its batch in place."""

    def inputs(self, batch):
        return batch["pair"][0].add_(1)


EXACT = {
    "activations": (["mask", "skip", "pair", "reversed", "in place", "gain", "frozen"], {}),
    "hooks": (["captured", "hooked", "shared", "weight norm"], {"micro_batch_size": None}),
    "statistics": (["inner norm", "outer norm", "passed buffer", "residual", "dropout", "outer dropout"], {}),
    "recomputed": (["centre", "inner norm", "dropout"], {"activation_checkpointing": True}),
    "Stateful": ([], {}),
    "Skipping": ([], {"pipeline_split": [1, 1, 1, 1], "micro_batch_size": 1}),
    "Supplied": ([], {}),
}


def config(run_dir, name, parts, **training):
    keys = ["validation.sanity_batches=0", "checkpoint.verify_model=false"]
    made = assembled(run_dir, parts, *keys, **{"steps": 2} | training)
    if name[0].isupper():
        made["model"]["_target_"] = f"{__name__}.{name}"
    if name == "Supplied":
        made["model"]["file"] = f"{run_dir}.txt"
    if name == "Stateful":
        made["loss"] = {"_target_": f"{__name__}.Shifting"}
    return made


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("interleaved")
    cases = {name: [config(root / name, name, parts, **CHUNKS | own)] for name, (parts, own) in EXACT.items()}
    cases["Sampling"] = [config(root / "Sampling", "Sampling", [], **CHUNKS)]
    cases["too many"] = [config(root / "many", "many", [], pipeline_parallel=2, pipeline_chunks=3)]
    # The block that leaves a result in an attribute is on the rank that reads it.
    cases["side channel"] = [config(root / "side", "side", ["side channel"], **CHUNKS)]
    return root, train_each(cases, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_a_model_gives_the_weights_and_buffers_of_one_process(runs, name, tmp_path):
    (root, errors), (parts, own) = runs, EXACT[name]
    assert name not in errors, errors[name]["message"]
    runner.run(config(tmp_path / name, name, parts, micro_batch_size=(CHUNKS | own)["micro_batch_size"]))
    assert_same_result(root / name, tmp_path / name)
    assert "not fully checked" not in (root / name / "run.log").read_text()
    if name == "Supplied":  # Two steps of three micro-batches, which follow the check of the split model.
        split, alone = (
            [*map(float, (at / "Supplied.txt").read_text().split())][-6:] for at in (root, tmp_path)
        )
        assert split == pytest.approx(alone, abs=1e-12) and len(split) == 6 and all(split)


@pytest.mark.slow
def test_the_stages_of_an_evaluation_draw_the_same_numbers(runs):
    root, errors = runs
    assert "Sampling" not in errors, errors["Sampling"]["message"]
    assert "not fully checked" not in (root / "Sampling" / "run.log").read_text()


@pytest.mark.slow
def test_what_cannot_work_is_refused(runs, tmp_path):
    for name, cure in {"too many": "Use at most 2.", "side channel": "only by returning them"}.items():
        assert runs[1][name]["exit_status"] == 2 and cure in runs[1][name]["message"]
    with pytest.raises(runner.InputError, match=r"pipeline_chunks.*needs training.pipeline_parallel"):
        runner.run(config(tmp_path, "alone", [], pipeline_chunks=2))
    with pytest.raises(runner.InputError, match=r"pipeline_split.* 4 stages"):
        runner.run(config(tmp_path, "alone", [], **CHUNKS | {"pipeline_split": [2, 3]}))


def test_each_stage_has_its_own_state_and_the_last_change_is_kept():
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=0.5), nn.BatchNorm1d(1, momentum=0.5))
    mean, calls = model[0].running_mean, []
    states = StageStates(model, RunningBuffers(model, World(device=torch.device("cpu"))), [0, 2, 4])
    with states.apart() as switch_to:
        for stage in (0, 2, 4, 2, 0):
            switch_to(stage)
            if not hasattr(model, "hook"):
                model.hook = model.register_forward_hook(lambda *_: calls.append(0))
            if stage < 4:
                model[0](torch.full((2, 1), 4.0 + 2 * stage))
    assert model[0].running_mean is mean and mean.tolist() == [6] and model[0].num_batches_tracked == 2
    assert model[1].num_batches_tracked == 0
    model.eval()(torch.ones(1, 1))
    model.hook.remove()
    model(torch.ones(1, 1))
    assert calls == [0]


class CountingReductions:
    """Writes down how often FSDP2 has reduced each unit in the second step."""

    def __init__(self, folder):
        self.folder, self.counts = Path(folder), Counter()

    def after_update(self, model, progress, outcome):
        if progress.step == 0:
            self.reduce, _fsdp_param_group.foreach_reduce = _fsdp_param_group.foreach_reduce, self.count
        else:
            _fsdp_param_group.foreach_reduce = self.reduce
            (self.folder / os.environ["RANK"]).write_text(json.dumps(list(self.counts.values())))

    def count(self, parameters, *arguments, **keywords):
        self.counts[id(parameters[0])] += 1
        return self.reduce(parameters, *arguments, **keywords)


@pytest.mark.slow
def test_stage_2_reduces_each_unit_once_in_a_step(tmp_path):
    counting = [{"_target_": f"{__name__}.CountingReductions", "folder": str(tmp_path)}]
    layout = CHUNKS | {"pipeline_split": [2, 1, 2, 1], "micro_batch_size": 1, "zero_stage": 2}
    parts = ["rare", "unused", "gain"]
    sharded = config(
        tmp_path / "split", "split", parts, depth=4, blocks=["blocks.*"], callbacks=counting, **layout
    )
    train_all([sharded], 4)
    # The first pipeline rank has three blocks and the root, and the second has one block and the root.
    counts = [json.loads((tmp_path / str(rank)).read_text()) for rank in range(4)]
    assert counts == [[1] * 4] * 2 + [[1] * 2] * 2
    runner.run(config(tmp_path / "alone", "alone", parts, depth=4))
    assert_same_result(tmp_path / "split", tmp_path / "alone")


@pytest.mark.slow
def test_sharded_ranks_may_skip_different_modules(tmp_path):
    layout = CHUNKS | EXACT["Skipping"][1] | {"zero_stage": 3}
    train_all([config(tmp_path / "split", "Skipping", [], **layout)], 4)
    runner.run(config(tmp_path / "alone", "Skipping", []))
    assert_same_result(tmp_path / "split", tmp_path / "alone")


def exchange_on_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    groups = {"device_group": dist.new_group(), "host": Channel(dist.new_group())}
    link = Link(World(device=torch.device("cpu"), rank=rank, size=2, **groups))
    if rank == 0:
        for length in range(4):
            values = torch.arange(float(length))
            link.send([Output.of("layer", {"values": values, "mask": values > 1})])
            values.zero_()
    dist.barrier()
    if rank == 1:
        for length in range(4):
            values = torch.arange(float(length))
            torch.testing.assert_close(link.receive()[0].value(), {"values": values, "mask": values > 1})
    link.finish()
    dist.barrier()


def test_a_send_returns_before_its_receive_is_posted(tmp_path):
    ranks = [processes.start(exchange_on_rank, rank, tmp_path) for rank in range(2)]
    assert processes.exit_codes(ranks) == [0, 0]
