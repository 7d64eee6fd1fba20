"""A language model of a random architecture, in a random layout of four ranks, equals one process.

It draws a third as many cases as `test_random_models`, and follows the same two variables.
"""

import os
import random

import pytest

from tests.domains.language.uneven import uneven_models
from tests.support.layouts import assert_layouts_are_exact

pytestmark = pytest.mark.slow

FIRST = int(os.environ.get("RUNNER_FIRST_CASE", 0))
SEEDS = range(FIRST, FIRST + max(int(os.environ.get("RUNNER_CASES", 6)) // 3, 1))
SPLITS = {
    "llama": ["tensor_parallel"],
    "gpt2": [],
    "mistral": ["tensor_parallel"],
    "mixtral": ["expert_parallel"] * 2,
    "idefics3": ["tensor_parallel"],
}
"""What each architecture allows besides a pipeline and context parallelism."""


def draw(seed):
    """Returns the architecture, followed by keys of `training`."""
    rng = random.Random(seed)
    kind = rng.choice(list(SPLITS))
    split = rng.choice([None, "pipeline_parallel", *SPLITS[kind]])
    layout = {split: 2} if split else {}
    layout["context_parallel"] = rng.choice(["auto", "auto", 2, 2 if split else 4])
    layout["micro_batch_tokens"] = rng.choice([8, 16])
    layout["zero_stage"] = rng.choice([0, 2, 3, 3] if split == "tensor_parallel" else [0, 1, 2, 3, 3])
    if not split and layout["zero_stage"] > 1 and layout["context_parallel"] != 4 and rng.random() < 0.3:
        layout["replicas"] = 2
    if split == "pipeline_parallel":
        layout["pipeline_chunks"] = rng.choice([2, 2, 1])
        if kind == "mixtral" and rng.random() < 0.5:
            layout["expert_parallel"] = 2
    if kind == "idefics3" and rng.random() < 0.6:
        layout["encoder_parallel"] = "true"
    if rng.random() < 0.3:
        layout["micro_batch_size"] = 1
    if rng.random() < 0.4:
        layout["activation_checkpointing"] = "true"
    return kind, *(f"{key}={value}" for key, value in layout.items())


def test_each_case_equals_one_process_and_resumes(tmp_path):
    layouts = list(map(draw, SEEDS))
    print(*zip(SEEDS, layouts, strict=True), sep="\n")
    assert_layouts_are_exact(tmp_path, layouts, 4, models=uneven_models(tmp_path))
