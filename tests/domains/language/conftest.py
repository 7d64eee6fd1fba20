import pytest

from tests.domains.language.harness import KINDS, write_model, write_pairs, write_vision_model


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    return {kind: write_model(folder / kind, kind) for kind in KINDS}


@pytest.fixture(scope="session")
def vision_hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision_hub")
    return {kind: write_vision_model(folder / kind, kind) for kind in ("idefics3", "llava", "gemma3")}


@pytest.fixture
def pairs(tmp_path):
    return tmp_path / "pairs.jsonl", write_pairs(tmp_path / "pairs.jsonl", 7)
