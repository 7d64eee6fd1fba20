"""`runner.run` and `runner.load` in a program that has modules of its own imported."""

import copy
import importlib
import logging
import pickle
import random
import sys

import numpy as np
import pytest
import torch

import runner
from runner.store import code_copy
from runner.store.code_import import Code
from runner.store.stored_run import StoredRun
from runner.store.user_modules import Source, imports_of
from tests.support.project import config, delete_sources, edit, forget_modules, write_project
from tests.support.runs import assert_same_bits, cli

X = torch.linspace(-1, 1, 12).reshape(3, 4)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_project(tmp_path))
    yield tmp_path
    forget_modules()


def expected(model, activation, scale):
    return scale * model.last(activation(model.first(X)))


def test_two_versions_of_a_module_live_beside_the_programs_own(project, caplog):
    runner.run(config(project / "a"))
    assert type(runner.load(project / "a", trust=True)) is importlib.import_module("mine.net").Net
    pickle.dumps(runner.load(project / "a", trust=True))
    edit(project)
    edit(project, "my_scale.py", "2.0", "3.25")
    runner.run(config(project / "b"))
    edit(project, old="sigmoid", new="tanh")
    edit(project, "my_scale.py", "3.25", "5")
    forget_modules()
    today = importlib.import_module("mine.net").Net()
    assert torch.equal(today(X), expected(today, torch.tanh, 5))
    modules, finders = dict(sys.modules), list(sys.meta_path)

    with caplog.at_level(logging.WARNING):
        first = runner.load(project / "a", trust=True)
    second = runner.load(project / "b" / "model.safetensors", trust=True)
    assert "mine/layers.py" in caplog.text
    # Each forward pass imports my_scale, long after the model was built.
    assert torch.equal(first(X), expected(first, torch.relu, 2))
    assert torch.equal(copy.deepcopy(second)(X), expected(second, torch.sigmoid, 3.25))
    current = runner.load(project / "a", trust=True, code="current")
    assert torch.equal(current(X), expected(first, torch.tanh, 5))
    assert all(sys.modules[name] is module for name, module in modules.items())
    assert sys.meta_path == finders


def test_a_loaded_model_imports_late_by_name_from_its_own_version(project):
    edit(project, "mine/net.py", "from my_scale import SCALE", "SCALE = import_module('my_' + 'scale').SCALE")
    edit(project, "mine/net.py", "import torch", "import torch\nfrom importlib import import_module")
    runner.run(config(project / "a"))
    delete_sources(project)
    forget_modules()
    model = runner.load(project / "a", trust=True)
    assert torch.equal(model(X), expected(model, torch.relu, 2))
    assert "mine" not in sys.modules


def test_a_model_file_apart_from_its_run_is_refused_once_its_class_is_edited(project):
    runner.run(config(project / "a"))
    file = (project / "a/model.safetensors").rename(project / "alone.safetensors")
    edit(project, "my_sets/points.py", "sin", "tanh")
    model = runner.load(file, trust=True)
    assert torch.equal(model(X), expected(model, torch.relu, 2))
    edit(project)
    with pytest.raises(runner.InputError, match=r"mine/layers\.py.*code=current"):
        runner.load(file, trust=True)
    assert "mine/layers.py" in cli("export", file, "trust=true", cwd=project, status=2).stderr
    assert torch.equal(runner.load(file, trust=True, code="current")(X), expected(model, torch.sigmoid, 2))


def test_no_stored_code_runs_without_trust(project):
    runner.run(config(project / "a"))
    forget_modules()
    with pytest.raises(runner.InputError, match="trust=True"):
        runner.load(project / "a")
    assert "mine" not in sys.modules


def test_a_run_trains_what_it_copies_though_the_program_imported_an_earlier_text(project):
    stale = importlib.import_module("mine.net")
    edit(project)
    runner.run(config(project / "stale"))
    assert sys.modules["mine.net"] is stale
    forget_modules()
    runner.run(config(project / "fresh"))
    assert_same_bits(project / "stale", project / "fresh")


@pytest.mark.slow
def test_a_second_call_after_an_edit_must_choose_its_code(project):
    runner.run(config(project / "whole"))
    for name in ("saved", "current"):
        runner.run(config(project / name, stop_at_step=3))
    edit(project)
    with pytest.raises(runner.InputError, match=r"mine/layers\.py"):
        runner.run(config(project / "saved"))
    saved = runner.run(config(project / "saved"), code="saved")
    assert_same_bits(project / "saved", project / "whole")
    assert runner.run(config(project / "current"), code="current")["val"] != saved["val"]
    with pytest.raises(runner.InputError, match="code"):
        runner.run(config(project / "saved"), code="newest")


def test_a_job_can_load_another_run_as_a_committee_does(project):
    runner.run(config(project / "a"))
    edit(project)
    runner.run(config(project / "b"))
    forget_modules()
    with Code(code_copy.CodeCopy(project / "a").read()).in_use():
        other = runner.load(project / "b", trust=True)
        own = importlib.import_module("mine.net").Net()
        assert torch.equal(other(X), expected(other, torch.sigmoid, 2))
        assert torch.equal(own(X), expected(own, torch.relu, 2))


@pytest.mark.slow
def test_each_version_compiles_with_its_own_globals(project):
    edit(project, "mine/layers.py", "def ", "import torch\nGAIN = torch.tensor(1.0)\ndef ")
    edit(project, "mine/layers.py", "x.relu()", "GAIN * x.relu()")
    runner.run(config(project / "a"))
    edit(project, "mine/layers.py", "1.0", "0.25")
    runner.run(config(project / "b"))
    for name in "ab":
        torch.compiler.reset()
        with Code(code_copy.CodeCopy(project / name).read()).in_use():
            model = runner.load(project / name, trust=True)
            assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(X), model(X))


def test_a_class_of_the_script_marks_the_run_and_its_edit_is_refused(project, monkeypatch):
    def define(activation):
        head = "class Head(Linear):\n  def forward(self, x): return act(super().forward(x))"
        text = f"def act(x): return x.{activation}()\n{head}"
        exec(text, names := {"__name__": "__main__", "Linear": torch.nn.Linear})
        for name in ("act", "Head"):
            monkeypatch.setattr(sys.modules["__main__"], name, names[name], raising=False)

    def run(step, **choice):
        model = {"_target_": "__main__.Head", "in_features": 4, "out_features": 2}
        return runner.run(config(project / "a", stop_at_step=step) | {"model": model}, **choice)

    for step in (1, 2):
        define("tanh")
        run(step)
    provenance = StoredRun(project / "a").provenance
    assert (provenance["reproducible"], provenance["code_not_kept"]) == (False, ["__main__.Head"])
    define("sin")
    with pytest.raises(runner.InputError, match=r"__main__\.act"):
        run(3)
    assert run(3, code="current")["step"] == 3
    assert run(4)["step"] == 4


def test_a_file_beyond_the_limit_is_known_by_its_checksum(project):
    edit(project, "my_scale.py", "\n", "\n" + "#" * code_copy.MAX_FILE_BYTES)
    runner.run(config(project / "a"))
    assert not (project / "a/code/my_scale.py").exists()
    assert StoredRun(project / "a").provenance["code_not_kept"] == ["my_scale.py"]
    runner.load(project / "a", trust=True)
    edit(project, "my_scale.py", "2.0", "3.25")
    with pytest.raises(runner.InputError, match="too large"):
        runner.load(project / "a", trust=True)


def test_an_installed_distribution_gives_its_version_and_an_editable_one_its_files(project, monkeypatch):
    target = project / "target"
    for name, record in (("my_unused", "my_unused.py,,\n"), ("mine", "mine.pth,,\n")):
        (info := target / f"{name}-4.5.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 4.5\n")
        (info / "RECORD").write_text(record)
    (project / "my_unused.py").rename(target / "my_unused.py")
    monkeypatch.syspath_prepend(target)
    edit(project, "mine/net.py", "import torch", "import torch, my_unused")
    runner.run(config(project / "a"))
    provenance = StoredRun(project / "a").provenance
    assert provenance["versions"]["my_unused"] == provenance["versions"]["mine"] == "4.5"
    assert "mine/net.py" in provenance["code"]["files"]
    assert "my_unused.py" not in provenance["code"]["files"]


def test_the_imports_of_a_source_are_found_in_every_spelling():
    text = b"""
import a.b as c, d  # import e
from . import f
from ..g import (
    h,  # i
    j as k,
)
def late():
    if x: from l.m import n; import o
    import_module("p.q")
"""
    found = imports_of(Source("top.sub.module", "module.py", text))
    assert found >= {"a.b", "d", "top.sub.f", "top.g.h", "top.g.j", "l.m.n", "o", "p.q"}
    assert not found & {"c", "e", "top.g.i", "top.g.k"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
def test_the_callers_generators_are_left_as_they_were(project, device):
    place = "cpu" if device == "cpu" else torch.accelerator.current_accelerator()

    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        between()
        return random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=place).item()

    assert draws(lambda: runner.run(config(project / "a", device=device))) == draws(lambda: None)
