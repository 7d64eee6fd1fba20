"""With models from the hub."""

import json
import pydoc_data.topics
import random
from pathlib import Path

import pytest
import transformers
from PIL import Image, ImageDraw

import runner
from tests.domains.language import harness
from tests.domains.language.harness import config, loss_by_transformers, skip_without_the_hub, texts
from tests.support.folders import ROOT
from tests.support.runs import cli, rows, summary, train_all

NAME = "distilbert/distilgpt2"
CHAT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]


def write_lines(path, topic, count):
    """Lines of Python's reference manual, each to be completed from its first words."""
    lines = [line.split() for line in pydoc_data.topics.topics[topic].splitlines() if len(line.split()) > 9]
    records = [{"prompt": " ".join(w[:2]), "completion": " " + " ".join(w[2:])} for w in lines[:count]]
    path.write_text("\n".join(map(json.dumps, records)))
    return records


def test_distilgpt2_learns_with_adapters_at_stage_3(tmp_path):
    skip_without_the_hub(NAME)
    train, val, run = tmp_path / "train.jsonl", tmp_path / "val.jsonl", tmp_path / "run"
    trained, held_out = write_lines(train, "specialnames", 24), write_lines(val, "attribute-access", 12)
    keys = ["model.lora.rank=8", "schedule.start_lr=1e-3", "model.dropout=0", "checkpoint.keep=1"]
    keys += ["training.zero_stage=3", "training.batch_size=24"]
    train_all([config(run, NAME, train, *keys, val=val)], 2)
    assert rows(run)[0]["loss"] == pytest.approx(loss_by_transformers(NAME, trained), rel=1e-5)
    assert summary(run)["val"]["loss"] < loss_by_transformers(NAME, held_out) - 0.1
    cli("export", run, "format=transformers", cwd=tmp_path)
    expected = summary(run)["val"]["loss"]
    assert loss_by_transformers(run / "export/model", held_out) == pytest.approx(expected, rel=1e-5)
    exported = bytes_in(run / "export")
    assert bytes_in(run) - exported < 1.2 * exported


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_the_labelled_tokens_of_smollm2_are_exactly_its_answers(tmp_path):
    skip_without_the_hub(CHAT)
    answers = ["Paris.", "def f():\n    return 'é🙂'\n", "Paris."]
    turns = [[{"role": "user", "content": "Paris."}, {"role": "assistant", "content": a}] for a in answers]
    system = [{"role": "system", "content": "Be brief."}]
    conversations = [turns[0], system + turns[0] + turns[1] + turns[2]]
    path = harness.write_lines(tmp_path / "chat.jsonl", [{"messages": each} for each in conversations])
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    for messages, sample in zip(conversations, texts(CHAT, path)[0].read([0, 1]), strict=True):
        assert sample.tokens.tolist() == tokenizer.apply_chat_template(messages).input_ids
        expected = "".join(f"{each['content']}<|im_end|>" for each in messages if each["role"] == "assistant")
        assert tokenizer.decode(sample.labels) == expected


def draw_picture(path, colour, seed):
    """A disc of a random size at a random place."""
    generator, picture = random.Random(seed), Image.new("RGB", (96, 96), "white")
    centre = generator.randint(32, 64), generator.randint(32, 64)
    ImageDraw.Draw(picture).circle(centre, generator.randint(18, 30), fill=colour)
    picture.save(path)
    return path.name


def test_smolvlm_learns_new_words_for_pictures(tmp_path):
    """The words are arbitrary. `generate` gets new pictures. Each is one small tile, for speed."""
    skip_without_the_hub(VISION)
    words, question, records = {"red": "Stop", "blue": "Swim"}, "Which signal?", []
    for seed, colour in enumerate([*words] * 40):
        image = {"type": "image", "path": draw_picture(tmp_path / f"{seed}.png", colour, seed)}
        asked = {"role": "user", "content": [image, {"type": "text", "text": question}]}
        records.append({"messages": [asked, {"role": "assistant", "content": words[colour]}]})
    path, run = harness.write_lines(tmp_path / "signals.jsonl", records), tmp_path / "run"
    keys = ["model.lora.rank=8", "data.max_length=null", "data.val=null"]
    keys += [
        "data.processor={do_image_splitting: false, max_image_size: {longest_edge: 128}, image_seq_len: 4}"
    ]
    runner.run(config(run, VISION, path, *keys, "schedule.start_lr=1e-3", "training.steps=16"))
    published = Path(transformers.utils.cached_file(VISION, "model.safetensors")).stat().st_size
    assert bytes_in(run) < 1.2 * published
    for colour, word in words.items():
        image = draw_picture(tmp_path / "new.png", colour, seed=100)
        assert (
            cli("generate", run, f"prompt={question}", f"image={image}", cwd=tmp_path).stdout == f"{word}\n"
        )


def test_requests_to_the_hub_stay_off_the_console(tmp_path):
    skip_without_the_hub(NAME)
    write_lines(tmp_path / "train.jsonl", "specialnames", 4)
    keys = ["experiment=language", f"model.name={NAME}", "data.train=train.jsonl"]
    assert "HTTP" not in cli("inspect", *keys, cwd=tmp_path).stdout


def test_the_published_example_learns_in_a_pipeline(tmp_path):
    skip_without_the_hub(NAME, "facebook/dinov2-small")
    keys = ["training.pipeline_parallel=2", "training.pipeline_split=[1,8]", "training.processes=2"]
    keys += ["training.steps=6", "logging.every_steps=1", "logging.plots=false", "training.device=cpu"]
    folder = ROOT / "docs/examples/image_text"
    cli("--config-dir", "conf", "experiment=published", *keys, f"run_dir={tmp_path}", cwd=folder)
    assert summary(tmp_path)["val"]["loss"] < rows(tmp_path)[0]["loss"] - 1
