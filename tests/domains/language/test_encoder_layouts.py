"""Where the image encoder of a vision-language model runs."""

import copy
import os
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import runner
from runner.config.training import Training
from runner.contracts import MicroBatch
from runner.jobs.probing import restoring_state
from runner.parallel.model import ShardedModel
from runner.parallel.stage import assign_stages
from runner.parallel.world import World
from tests.domains.language.harness import SIZES, config, write_conversations
from tests.parallel.harness import assert_layouts_equal_one_process
from tests.support.runs import assert_same_result, train_all

KEY, SMALL = "encoder_parallel=true", "encoder_micro_batch_size=2"


@pytest.fixture
def models(vision_hub, tmp_path):
    write_conversations(path := tmp_path / "chat.jsonl", [0, 3, 0, 0, 1, 0, 0, 1, 0])

    def model(kind, own, run_dir, *keys):
        common = ["data.max_length=null", "training.batch_size=3"]
        return config(run_dir, vision_hub[kind], path, *common, *own, *keys)

    # A key's bias has only rounding errors for a gradient, and HybridMuon's tiny epsilon makes steps of them.
    own = {"idefics3": [], "llava": ["training.freeze=['*.k_proj.bias']"], "gemma3": ["model.lora.rank=2"]}
    return {kind: partial(model, kind, keys) for kind, keys in own.items()}


@pytest.mark.slow
def test_an_encoder_on_all_ranks_gives_the_result_of_one_process(tmp_path, models):
    # `encoder_micro_batch_size` is refused unless single images can be distributed.
    stages = "pipeline_parallel=2", "pipeline_chunks=2", "pipeline_split=[1,2,1,1]", "micro_batch_size=2"
    layouts = [
        ("idefics3", KEY, SMALL, "tensor_parallel=2"),
        ("llava", KEY, SMALL, *stages),  # The encoder is in the second stage.
        ("gemma3", KEY, SMALL, "zero_stage=3", "micro_batch_size=1", "activation_checkpointing=true"),
    ]
    assert_layouts_equal_one_process(tmp_path, layouts, 2, models=models)


class CountImages:
    """A callback that writes how many images this rank encodes in training, from the second step on."""

    def __init__(self, folder):
        self.path = Path(folder, f"images-{os.environ.get('RANK', 0)}")

    def after_update(self, model, progress, outcome):
        def count(module, inputs, output):
            with self.path.open("a") as file:
                file.write("x" * len(output) * module.training)

        if progress.step == 0:
            model.model.model.vision_tower.embeddings.register_forward_hook(count)


@pytest.mark.slow
def test_ranks_that_share_samples_encode_each_image_once(tmp_path, models):
    def counted(name, *layout):
        keys = ["precision=fp64", "batch_size=9", "steps=2", *layout]
        keys += [f"callbacks=[{{_target_:{__name__}.CountImages,folder:{tmp_path / name}}}]"]
        return models["llava"](tmp_path / name, *(f"training.{key}" for key in keys))

    layouts = {
        "context": [KEY, "context_parallel=2"],
        "auto": [KEY, "context_parallel=auto", "micro_batch_tokens=60", "zero_stage=3"],
        "tensor": [KEY, "tensor_parallel=2"],
        "pipeline": ["pipeline_parallel=2", "pipeline_split=[1,4]"],
    }
    train_all([counted(name, *layout) for name, layout in layouts.items()], 2)
    runner.run(counted("alone"))
    for name in layouts:
        assert_same_result(tmp_path / name, tmp_path / "alone")
        counts = [len(path.read_text()) for path in sorted((tmp_path / name).glob("images-*"))]
        assert counts == ([5] if name == "pipeline" else [3, 2])


@pytest.mark.slow
def test_tasks_and_prompts_go_with_an_encoder_on_all_ranks(tmp_path, models):
    def asking(name, *layout):
        made = models["llava"](tmp_path / name, *(f"training.{key}" for key in ("precision=fp64", *layout)))
        prompts = [{"prompt": "the", "image": str(tmp_path / "chat-1-0.png"), "max_new_tokens": 2}]
        tasks = {"tasks": {"a": {"probability": 1}, "b": {"probability": 1}}, "shared": ["model.lm_head"]}
        return made | tasks | {"validation": made["validation"] | {"prompts": prompts}}

    train_all([asking("ddp", KEY), asking("sharded", KEY, "zero_stage=3")], 2)
    runner.run(asking("alone"))
    for name in ("ddp", "sharded"):
        assert_same_result(tmp_path / name, tmp_path / "alone")


def test_an_encoder_of_flat_patches_runs_by_whole_calls():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 0]}
    text = SIZES | {"intermediate_size": 8, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 8, "hidden_size": 8, "num_heads": 2, "patch_size": 2}
    tokens = {"image_token_id": 7, "video_token_id": 8, "vision_start_token_id": 9, "vision_end_token_id": 10}
    torch.manual_seed(0)
    plain = transformers.Qwen2VLForConditionalGeneration(
        transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **tokens)
    ).double()
    plain.encoder_plan = ("model.visual",)
    ids = torch.tensor([[9, 7, 10, 9, 7, 7, 10, 1]])
    batch = {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 7).int()}
    batch |= {
        "pixel_values": torch.randn(12, 24).double(),
        "image_grid_thw": torch.tensor([[1, 2, 2], [1, 2, 4]]),
    }
    model = ShardedModel(
        copy.deepcopy(plain), World(device=torch.device("cpu")), Training(encoder_parallel=True)
    )
    micro_batches = [MicroBatch(batch, {}, False)]
    loss = model.with_images_encoded(lambda _, inputs: model(**inputs).loss, micro_batches, 0)
    model.forward_backward(micro_batches, loss, lambda _: nullcontext())
    plain(**batch).loss.backward()
    expected = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(model.gradients(), expected, atol=1e-12, rtol=0)


def test_an_encoder_that_cannot_be_cut_is_refused_before_training(tmp_path, models, monkeypatch):
    def with_the_mean(self, x):
        return x + x.mean(0)

    monkeypatch.setattr(transformers.models.clip.modeling_clip.CLIPMLP, "forward", with_the_mean)
    keys = "steps=0", KEY, SMALL
    with pytest.raises(runner.InputError, match="cannot be cut"):
        runner.run(models["llava"](tmp_path / "run", "data.val=null", *(f"training.{key}" for key in keys)))


def test_llava_gets_only_the_hidden_state_that_it_uses_also_after_a_trial_pass(vision_hub):
    model = transformers.AutoModelForImageTextToText.from_pretrained(vision_hub["llava"])
    encode = partial(model.get_image_features, torch.ones(1, 3, 8, 8))
    with restoring_state(model):
        encode()
    assert [state is not None for state in encode().hidden_states] == [False, True, False]


def test_one_pipeline_stage_has_the_encoder_and_a_plan_for_text_has_none(tmp_path, models, pairs):
    def stages(name, split, *keys):
        runner.run(models["llava"](tmp_path / name, "training.steps=0", *keys))
        model = runner.load(tmp_path / name)
        planned = assign_stages(model, Training(pipeline_parallel=2, pipeline_split=split))
        return planned.get(model.model.model.vision_tower)

    assert stages("images", [3, 2]) == 0
    assert stages("text", [2, 2], f"data.train={pairs[0]}", f"data.val={pairs[0]}") is None
