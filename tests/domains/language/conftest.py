import pytest

from tests.domains.language.harness import KINDS, write_model, write_pairs


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    return {kind: write_model(folder / kind, kind) for kind in KINDS}


@pytest.fixture
def pairs(tmp_path):
    return tmp_path / "pairs.jsonl", write_pairs(tmp_path / "pairs.jsonl", 7)
