"""A fork of a language run needs neither its parent nor the files that the parent was built from."""

import shutil

import runner
from tests.domains.language.harness import config, write_model, write_pairs
from tests.support.forks import fork
from tests.support.runs import assert_same_bits


def test_a_fork_takes_the_tokenizer_and_the_weights_along(tmp_path):
    model = write_model(tmp_path / "model", "gpt2")
    write_pairs(text := tmp_path / "pairs.jsonl", 40)
    runner.run(config(tmp_path / "parent", model, text, "checkpoint.keep_every_steps=1"))
    shutil.rmtree(model)
    assert_same_bits(fork(tmp_path / "parent", tmp_path / "fork", "step=1"), tmp_path / "parent")
