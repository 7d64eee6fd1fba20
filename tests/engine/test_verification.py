"""The model file gives what the validated model gave, or the run says so."""

import pytest
import torch
from torch import nn

import runner
from runner.jobs import verification
from runner.store.model_file import SavedModel
from tests.support.classifier import Blobs, Classifier, classifier, part
from tests.support.runs import assert_same_bits, summary, train_all


def local(name, **arguments):
    return part(name, **arguments) | {"_target_": f"{__name__}.{name}"}


class Fourier(Classifier):
    """Keeps random features outside its state_dict. Without `is_seeded`, they differ in each build."""

    def __init__(self, is_seeded=True):
        super().__init__()
        generator = torch.Generator()
        generator.seed()
        self.features = torch.randn(4, 4, generator=None if is_seeded else generator)

    def forward(self, x):
        return super().forward((x @ self.features).sin())


class Annealed(Classifier):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def forward(self, x):
        self.temperature *= 0.9 if self.training else 1
        return super().forward(x) / self.temperature


def test_random_values_outside_the_weights_are_loaded_as_they_were_trained(tmp_path):
    loss = runner.run(classifier(tmp_path, "seed=3", model=local("Fourier")))["val"]["loss"]
    val = Blobs(10, seed=1)
    loaded = nn.functional.cross_entropy(runner.load(tmp_path, trust=True)(val.x), val.y)
    assert loaded.item() == pytest.approx(loss, abs=1e-12)


def test_a_model_that_cannot_be_rebuilt_is_refused_before_training(tmp_path):
    with pytest.raises(runner.InputError, match=r"it would be another model.*register_buffer"):
        runner.run(classifier(tmp_path / "run", model=local("Fourier", is_seeded=False)))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_state_that_the_file_lacks_fails_the_run_and_loses_nothing(tmp_path):
    with pytest.raises(runner.RunError, match=r"model\.safetensors is not the model that was validated"):
        runner.run(classifier(tmp_path / "one", model=local("Annealed")))
    assert summary(tmp_path / "one")["status"] == "failed"
    assert (tmp_path / "one/checkpoints/step_00000006").exists()
    sharded = classifier(tmp_path / "two", "training.zero_stage=3", model=local("Annealed"))
    assert "is not the model that was validated" in str(train_all([sharded], 2, may_fail=True))


@pytest.mark.parametrize("max_bytes", [1 << 30, 0])
def test_a_wrong_weight_in_the_file_is_found_at_any_size(tmp_path, monkeypatch, max_bytes):
    def write(saved, path, **options):
        wrong = dict(saved.weights) | {"last.bias": saved.weights["last.bias"] + 1e-3}
        original(SavedModel(saved.recipe, saved.dtype, wrong), path, **options)

    original = SavedModel.write
    monkeypatch.setattr(verification, "MAX_WHOLE_BYTES", max_bytes)
    assert runner.run(classifier(tmp_path / "right"))["status"] == "finished"
    monkeypatch.setattr(SavedModel, "write", write)
    with pytest.raises(runner.RunError, match=r"its output for data\.val differs"):
        runner.run(classifier(tmp_path / "wrong"))


class Neighbours(Classifier):
    def forward(self, x):
        return super().forward(x) + 0 * torch.cdist(x, x).topk(3).values


class Noisy(Classifier):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return super().forward(x + torch.randn(x.shape, generator=self.generator))


@pytest.mark.parametrize("model", ["Neighbours", "Noisy"])
def test_a_model_that_needs_several_samples_or_draws_its_own_noise_is_not_refused(tmp_path, model):
    assert runner.run(classifier(tmp_path, model=local(model)))["status"] == "finished"


def test_the_checks_change_no_bit(tmp_path):
    parts = {"model": part("Classifier", dropout=0.3, batch_norm=True)}
    parts["loss"] = {"_target_": "torch.nn.CrossEntropyLoss", "reduction": "none"}
    runner.run(classifier(tmp_path / "checked", **parts))
    off = ["training.coupling=none", "checkpoint.verify_model=false"]
    runner.run(classifier(tmp_path / "unchecked", *off, data={"seed_generators": False}, **parts))
    assert_same_bits(tmp_path / "checked", tmp_path / "unchecked")
