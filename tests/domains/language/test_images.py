"""Conversations with images, and the vision-language models that read them."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import runner
from runner.domains.language.images import open_image
from tests.domains.language.harness import config, texts, write_conversations, write_lines, write_vision_model
from tests.parallel.harness import assert_layouts_equal_one_process
from tests.support.devices import ON_DEVICE, num_ranks
from tests.support.layouts import assert_layouts_are_exact
from tests.support.runs import assert_same_bits, cli, summary, train_all, weights

WHOLE = "data.max_length=null"
IMAGE = {"type": "image", "path": "a.png"}


def asking(*content, **more):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "!"}]} | more


def tiny_models(folder):
    """Their blocks are large enough to be sharded one by one. Some batches have no image at all."""
    base = write_vision_model(folder / "base", "idefics3", inner=4096)
    write_conversations(path := folder / "chat.jsonl", [0, 2, 0, 0, 1, 0, 0, 1, 0])

    def model(own, run_dir, *keys):
        return config(run_dir, base, path, WHOLE, "training.batch_size=3", *own, *keys)

    own = {"whole": [], "lora": ["model.lora.rank=2"], "frozen": ["model.freeze_encoder=true"]}
    return {name: partial(model, keys) for name, keys in own.items()}


@pytest.mark.slow
def test_batches_with_and_without_images_give_one_result_at_any_layout(tmp_path):
    layouts = [
        ("lora", "zero_stage=3", "micro_batch_size=1", "activation_checkpointing=true"),
        ("frozen", "zero_stage=2", "micro_batch_size=1"),
        ("lora", "zero_stage=1"),
        ("whole", "zero_stage=0", "micro_batch_size=1"),
        ("whole", "pipeline_parallel=2", "micro_batch_size=2"),
        ("whole", "tensor_parallel=2"),
    ]
    assert_layouts_equal_one_process(tmp_path, layouts, 2, models=tiny_models(tmp_path), optimizers=["adamw"])


@pytest.mark.slow
def test_a_sharded_run_with_images_equals_one_process_and_resumes(tmp_path):
    layouts = [("whole", "zero_stage=3")]
    assert_layouts_are_exact(tmp_path, layouts, 2, models=tiny_models(tmp_path), optimizers=["adamw"])


@pytest.mark.gpu
def test_a_device_agrees_with_the_cpu_on_images(tmp_path):
    model = tiny_models(tmp_path)["lora"]
    train_all([model(tmp_path / "device", ON_DEVICE, "training.zero_stage=3")], num_ranks())
    expected = runner.run(model(tmp_path / "cpu"))["val"]
    torch.testing.assert_close(summary(tmp_path / "device")["val"], expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("keys", [[], ["model.lora.rank=2"]], ids=["whole", "lora"])
def test_a_frozen_encoder_stays_as_it_is(vision_hub, tmp_path, keys):
    write_conversations(path := tmp_path / "chat.jsonl", [1] * 5)
    base = vision_hub["llava"]
    runner.run(config(tmp_path / "run", base, path, WHOLE, "model.freeze_encoder=true", *keys))
    before = transformers.AutoModelForImageTextToText.from_pretrained(base).state_dict()
    after = {key.removeprefix("model."): value for key, value in weights(tmp_path / "run").items()}
    changed = [key for key in after if key not in before or not torch.equal(after[key], before[key])]
    assert {key.split(".")[1] for key in changed} - {"weight"} == {"language_model", "multi_modal_projector"}


def test_images_count_in_a_samples_size_and_cost(vision_hub, tmp_path):
    write_conversations(path := tmp_path / "chat.jsonl", [0, 1, 2])
    source, samples = texts(vision_hub["llava"], path)
    assert [sample.count("<image>×16") for sample in samples] == [0, 1, 2]
    # The encoder is as large as the text model, and sees 16 patches of an image.
    assert (source.costs() - source.sizes()).tolist() == pytest.approx([0, 16, 32])
    assert source.describe().endswith(", 3 images")


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_a_limit_never_cuts_through_an_image(vision_hub, tmp_path, kind):
    write_conversations(path := tmp_path / "chat.jsonl", [2])
    (whole,) = texts(vision_hub[kind], path)[0].read([0])
    first, second = np.flatnonzero(np.diff(whole.labelled.astype(int)) == 1) + 1
    for limit, num_images in [(first + 1, 1), (second, 1), (second + 1, 2)]:
        (sample,) = texts(vision_hub[kind], path, max_length=int(limit))[0].read([0])
        assert len(sample.images) == num_images and sample.labelled.any() and len(sample.tokens) <= limit
    run = config(tmp_path / "run", vision_hub[kind], path, f"data.max_length={second + 1}")
    assert runner.run(run)["status"] == "finished"


def test_the_usual_ways_to_name_an_image_give_one_sample(vision_hub, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    records = [
        asking(IMAGE),
        asking({"type": "image", "image": str(tmp_path / "a.png"), "text": None}),
        asking({"type": "image_url", "image_url": {"url": "a.png"}}),
        asking({"type": "image"}, images=["a.png"]),
    ]
    source, samples = texts(vision_hub["llava"], write_lines(tmp_path / "chat.jsonl", records))
    assert samples == ["u:<image>×16<stop>\na:⟦!<stop>⟧\n"] * 4
    assert [each.images for each in source.read(range(4))] == [[str(tmp_path / "a.png")]] * 4


def test_an_image_is_read_as_a_viewer_shows_it(tmp_path):
    grey = np.array([[0, 255], [128, 255]], np.uint8)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.dstack([grey * 0, 255 - grey])).save(tmp_path / "transparent.png")
    (exif := Image.Exif())[0x0112] = 3
    Image.fromarray(grey[::-1, ::-1]).save(tmp_path / "turned.png", exif=exif)
    for name in ("deep", "transparent", "turned"):
        np.testing.assert_array_equal(open_image(tmp_path / f"{name}.png"), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (asking({"type": "image", "path": "gone.png"}), r"the image \S*gone\.png is missing"),
        (asking({"type": "image", "path": "cut.png"}), r"the image \S*cut\.png cannot be read"),
        (asking({"type": "image", "path": "chat.jsonl"}), r"the image \S*chat\.jsonl cannot be read"),
        (
            asking({"type": "image", "url": "https://example.org/a.png"}),
            "an image needs the `path` of a file",
        ),
        (asking({"type": "image", "image": "iVBOR" * 99}), "an image needs the `path` of a file"),
        (asking({"type": "image", "path": "dark.png"}), r"the image \S* uses at most 12 of its 16 bits"),
        (asking({"type": "image"}), "an image needs the `path` of a file"),
        (asking({"type": "text", "text": "<image>"}), "the text has <image> but no image"),
        (asking(IMAGE, {"type": "text", "text": "<image>"}), "the text has <image> but no image"),
        ({"text": "a", "image": "a.png"}, "only `messages` can show an image"),
    ],
)
def test_a_bad_image_is_named_with_its_line(vision_hub, tmp_path, record, message):
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.png")
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(tmp_path / "dark.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:-900])
    path = write_lines(tmp_path / "chat.jsonl", [asking(IMAGE), record])
    with pytest.raises(runner.InputError, match=rf"chat\.jsonl, line 2: {message}"):
        texts(vision_hub["llava"], path)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llava", "{crop: 4}", "data.processor.crop=4: unknown. Did you mean"),
        ("gemma3", "{do_pan_and_scan: true}", "this processor always uses False"),
        ("idefics3", "{image_seq_len: 3}", "data.processor=.*the model cannot read the images"),
        ("llava", "{crop_size: {height: 4, width: 4}}", "data.processor=.*the model cannot read the images"),
    ],
)
def test_an_unfit_setting_of_the_processor_is_named(vision_hub, tmp_path, kind, settings, message):
    write_conversations(path := tmp_path / "chat.jsonl", [1])
    with pytest.raises(runner.InputError, match=message):
        runner.run(config(tmp_path / "run", vision_hub[kind], path, WHOLE, f"data.processor={settings}"))


@pytest.mark.slow
def test_a_run_follows_its_moved_images_and_refuses_changed_ones(vision_hub, tmp_path):
    (tmp_path / "here").mkdir()
    write_conversations(path := tmp_path / "here/chat.jsonl", [1, 0, 2, 1, 1])
    base, stop = shutil.copytree(vision_hub["idefics3"], tmp_path / "base"), "training.stop_at_step=1"
    keys = [WHOLE, "data.processor={do_image_splitting: false}"]
    runner.run(config(tmp_path / "whole", base, path, *keys))
    runner.run(config(tmp_path / "run", base, path, *keys, stop))
    shutil.rmtree(base)
    path = path.parent.rename(tmp_path / "there") / path.name
    image = path.with_name("chat-0-0.png")
    original = image.read_bytes()
    Image.open(image).rotate(180).save(image)
    with pytest.raises(runner.InputError, match="data"):
        runner.run(config(tmp_path / "run", base, path, *keys))
    image.write_bytes(original)
    cli("resume", "run", f"data.train={path}", f"data.val={path}", cwd=tmp_path)
    assert_same_bits(tmp_path / "run", tmp_path / "whole")
    cli("export", "run", "format=transformers", "output=out", cwd=tmp_path)
    assert not transformers.AutoProcessor.from_pretrained(tmp_path / "out").image_processor.do_image_splitting
